//! A merge sort on the disk, in memory that does not grow with the number of items.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::path::Path;

use super::spool::Spool;
use queuellm_base::error::{Result, failed};

/// Items are sorted in memory in runs of this size, and this many runs are merged at a time.
const RUN_BYTES: usize = 512 << 10;
const MERGED_RUNS: usize = 32;

/// Items are ordered by their keys, and then by their values.
pub type Item<const N: usize> = (Vec<u8>, [u8; N]);

pub struct Sorter<const N: usize> {
    unsorted: Vec<Item<N>>,
    unsorted_bytes: usize,
    run_bytes: usize,
    spool: Spool,
    runs: Vec<Range<u64>>,
}

pub struct Sorted<const N: usize>(Spool);

impl<const N: usize> Sorter<N> {
    /// Its scratch files go in `folder`.
    pub fn new(folder: &Path) -> Self {
        let (unsorted, runs, spool) = (Vec::new(), Vec::new(), Spool::new(folder));
        Self { unsorted, unsorted_bytes: 0, run_bytes: RUN_BYTES, spool, runs }
    }

    pub fn add(&mut self, item: Item<N>) -> Result<()> {
        self.unsorted_bytes += 2 * size_of::<Item<N>>() + item.0.capacity();
        self.unsorted.push(item);
        if self.unsorted_bytes < self.run_bytes { Ok(()) } else { self.end_run() }
    }

    fn end_run(&mut self) -> Result<()> {
        let start = self.spool.end();
        self.unsorted.sort_unstable();
        self.unsorted.drain(..).try_for_each(|item| write(&mut self.spool, &item))?;
        self.unsorted_bytes = 0;
        self.runs.push(start..self.spool.end());
        Ok(())
    }

    pub fn finish(mut self) -> Result<Sorted<N>> {
        self.end_run()?;
        let Self { mut spool, mut runs, .. } = self;
        while runs.len() > 1 {
            let mut merged = Spool::new(&spool.folder);
            let longer = runs.chunks(MERGED_RUNS).map(|runs| merge::<N>(&spool, runs, &mut merged));
            runs = longer.collect::<Result<_>>()?;
            spool = merged;
        }
        Ok(Sorted(spool))
    }
}

impl<const N: usize> Sorted<N> {
    pub fn values(&self) -> impl Iterator<Item = Result<[u8; N]>> {
        let mut source = BufReader::new(self.0.read(0..self.0.end()));
        std::iter::from_fn(move || read(&mut source).transpose()).map(|item| Ok(item?.1))
    }
}

/// Returns where the merged run lies.
fn merge<const N: usize>(from: &Spool, runs: &[Range<u64>], to: &mut Spool) -> Result<Range<u64>> {
    let mut sources = Vec::from_iter(runs.iter().map(|run| BufReader::new(from.read(run.clone()))));
    let (start, mut heads) = (to.end(), BinaryHeap::new());
    for (run, source) in sources.iter_mut().enumerate() {
        heads.extend(read::<N>(source)?.map(|item| Reverse((item, run))));
    }
    while let Some(Reverse((item, run))) = heads.pop() {
        write(to, &item)?;
        heads.extend(read(&mut sources[run])?.map(|item| Reverse((item, run))));
    }
    Ok(start..to.end())
}

fn write<const N: usize>(spool: &mut Spool, (key, value): &Item<N>) -> Result<()> {
    [&(key.len() as u32).to_le_bytes()[..], key, value].iter().try_for_each(|it| spool.append(it))
}

fn read<const N: usize>(source: &mut BufReader<impl Read>) -> Result<Option<Item<N>>> {
    let mut read = || -> io::Result<_> {
        if source.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let (mut length, mut value) = ([0; 4], [0; N]);
        source.read_exact(&mut length)?;
        let mut key = vec![0; u32::from_le_bytes(length) as usize];
        source.read_exact(&mut key)?;
        source.read_exact(&mut value).map(|()| Some((key, value)))
    };
    read().map_err(|error| failed!("cannot read the order of the input's lines: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_sorts_as_the_standard_library_does_in_any_number_of_merges() {
        let folder = tempfile::tempdir().unwrap();
        for (count, run_bytes) in [(0, 1), (1, 1), (50, RUN_BYTES), (900, 9000), (9000, 400)] {
            let mut items = Vec::from_iter((0..count).map(|number: u32| {
                let random = u64::from(number).wrapping_mul(0x9E37_79B9_7F4A_7C15).to_be_bytes();
                (random.map(|byte| byte % 3).repeat(number as usize % 4), number.to_le_bytes())
            }));
            let mut sorter = Sorter { run_bytes, ..Sorter::new(folder.path()) };
            items.iter().for_each(|item| sorter.add(item.clone()).unwrap());
            items.sort();
            let sorted = sorter.finish().unwrap();
            assert!(sorted.values().map(Result::unwrap).eq(items.iter().map(|item| item.1)));
        }
    }
}
