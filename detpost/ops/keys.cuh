// A value and an index in one integer. The larger key has the larger value or, on a tie, the lower index.

typedef unsigned long long Key;

constexpr Key NO_KEY = 0;  // below every key
constexpr Key ABOVE_ALL_KEYS = ~0ull;

// The value must not be NaN.
__device__ inline Key make_key(float value, unsigned index) {
    unsigned bits = __float_as_uint(value);
    unsigned ordered = bits > 0x80000000u ? ~bits : bits | 0x80000000u;  // both zeros are equal
    return (Key)ordered << 32 | ~index;
}

__device__ inline float key_value(Key key) {
    unsigned ordered = key >> 32;
    return __uint_as_float(ordered >> 31 ? ordered & 0x7fffffffu : ~ordered);
}

__device__ inline unsigned key_index(Key key) { return ~(unsigned)key; }
