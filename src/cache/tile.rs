//! A run of a pass's rows that goes through a layer together.

use std::ops::Range;

use queuellm_backend::Segment;

pub struct Tile {
    pub rows: Range<usize>,
    /// The pass's sequences that have rows in it. The first and the last may have others too.
    pub sequences: Range<usize>,
    /// One for each of those.
    pub segments: Vec<Segment>,
}

impl Tile {
    /// Cuts the rows of these segments, none of which is empty, into [equal runs](Tile::runs).
    pub fn all(segments: &[Segment], most_rows: usize) -> Vec<Self> {
        let tile = |rows: Range<usize>| {
            let sequences = segments.partition_point(|it| it.rows.end <= rows.start)
                ..segments.partition_point(|it| it.rows.start < rows.end);
            let segments = segments[sequences.clone()].iter().map(|it| it.within(&rows)).collect();
            Self { rows, sequences, segments }
        };
        Self::runs(segments.last().map_or(0, |last| last.rows.end), most_rows).map(tile).collect()
    }

    /// The fewest runs that cover so many rows, all nearly as long.
    pub fn runs(rows: usize, most_rows: usize) -> impl Iterator<Item = Range<usize>> {
        let count = rows.div_ceil(most_rows);
        (0..count).map(move |run| rows * run / count..rows * (run + 1) / count)
    }
}
