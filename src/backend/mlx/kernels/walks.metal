// The lists by which recurrent kernels take states through tokens.

// Its walks, in order.
struct Sequence {
  uint first_walk, end_walk;
};

struct Walk {
  // Without `from` the state begins as zeros, and without `to` it is not kept.
  Address from, to;
  uint first_token, end_token;
};

struct Token {
  Address input;
  // Its row of the output, or NONE.
  uint output;
};

struct Lists {
  uint sequences, walks, tokens;
};
