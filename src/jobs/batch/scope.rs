//! Which of the input's lines a run answers, and what it may replace.

use std::ops::Range;
use std::str::FromStr;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Scope {
    /// Only so many lines are read.
    pub limit: Option<u64>,
    pub shard: Option<Shard>,
    /// Answers that the input no longer asks for are set aside, where they would refuse the run.
    pub redo: bool,
}

/// One of `count` consecutive parts, counted from 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shard {
    index: u32,
    count: u32,
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text.split_once('/').and_then(|(i, n)| i.parse().ok().zip(n.parse().ok()));
        let shard = numbers.map(|(index, count)| Self { index, count });
        shard
            .filter(|it| it.index < it.count)
            .ok_or("expected I/N, with I from 0 to N-1, as in 0/8")
    }
}

impl Scope {
    pub(super) fn most_lines(self) -> u64 {
        self.limit.unwrap_or(u64::MAX)
    }

    /// An answer that no line asks for may belong to a line that was not read.
    pub(super) fn keeps_other_answers(self) -> bool {
        self.limit.is_some()
    }

    /// This run's part of the `total` lines that were read.
    pub(super) fn range(self, total: u64) -> Range<u64> {
        let Shard { index, count } = self.shard.unwrap_or(Shard { index: 0, count: 1 });
        let edge = |index| (u128::from(total) * u128::from(index) / u128::from(count)) as u64;
        edge(index)..edge(index + 1)
    }
}

#[test]
fn shards_cover_every_line_once_and_evenly() {
    for (total, count) in [(0, 3), (2, 5), (10, 3), (1000, 7)] {
        let ranges = Vec::from_iter((0..count).map(|index| {
            Scope { shard: format!("{index}/{count}").parse().ok(), ..Scope::default() }
                .range(total)
        }));
        assert!(ranges.iter().all(|it| (it.end - it.start).abs_diff(total / count) <= 1));
        assert!(ranges.into_iter().flatten().eq(0..total));
    }
    assert!(["3/3", "0/0", "1", "-1/2"].iter().all(|text| text.parse::<Shard>().is_err()));
}
