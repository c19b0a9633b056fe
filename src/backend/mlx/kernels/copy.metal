// Copies of 32-bit words, whatever they hold.

struct RowCopy {
  Address from, to;
  // Without a list of the rows to take, they are taken in order.
  uint cols, from_stride, to_stride, picks;
};

METAL_FUNC void copy_rows(const thread Launch& l, RowCopy a) {
  uint row = a.picks == NONE ? l.group.y : item<uint>(l, a.picks, l.group.y);
  const device uint* from = (const device uint*)bytes_at(l, a.from) + ulong(row) * a.from_stride;
  device uint* to = (device uint*)bytes_at(l, a.to) + ulong(l.group.y) * a.to_stride;
  EACH_COLUMN(col, l, a.cols) to[col] = from[col];
}

struct Move {
  Address from, to;
};

struct Moves {
  // A threadgroup does `run` moves, in order. What moves is some parts of `words`, which lie `stride` apart.
  uint moves, run, words, stride;
};

// The grid has the parts in z. A thread takes the same words of every move, so a move may read an earlier one's.
METAL_FUNC void copy_scattered(const thread Launch& l, Moves a) {
  for (uint i = 0; i < a.run; i++) {
    Move own = item<Move>(l, a.moves, l.group.y * a.run + i);
    const device uint* from = (const device uint*)bytes_at(l, own.from) + ulong(l.group.z) * a.stride;
    device uint* to = (device uint*)bytes_at(l, own.to) + ulong(l.group.z) * a.stride;
    EACH_COLUMN(col, l, a.words) to[col] = from[col];
  }
}
