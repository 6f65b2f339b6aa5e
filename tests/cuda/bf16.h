static inline float widened(unsigned short bits) {
    union { unsigned bits; float value; } both = {(unsigned)bits << 16};
    return both.value;
}

static inline unsigned short rounded(float value) {
    union { float value; unsigned bits; } both = {value};
    return value != value ? 0xffff : (both.bits + 0x7fff + (both.bits >> 16 & 1)) >> 16;
}
