// Rounds keys and values as KvType says, and reads entries as ../../entries.rs lays them out.

// A SIMD-group holds the 32 values that share a scale. Magnitudes are ordered as their bits are, a NaN's above all.
METAL_FUNC half scale_of(float x) { return half(as_type<float>(simd_max(as_type<uint>(x) & 0x7fffffffu)) / 127.0f); }

METAL_FUNC char code_of(float x, half scale) {
  float code = rint(x / float(scale));
  return isnan(code) ? char(0) : char(fmin(fmax(code, -127.0f), 127.0f));
}

// `scales_start` is zero for an entry of f16.
METAL_FUNC float entry_value(const device uchar* entry, uint scales_start, uint col) {
  if (scales_start == 0) return float(((const device half*)entry)[col]);
  float scale = float(((const device half*)(entry + scales_start))[col / 32]);
  return float(half(float(((const device char*)entry)[col]) * scale));
}
