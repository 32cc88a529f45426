// Storage and the epilogue's arithmetic.
// The host defines BEFORE_AMPERE as 1 to use nothing that a GTX 10 card lacks, or as 0 to use sm_80's instructions.
#pragma once

#include "basics.cuh"
#include "scalar_ptx.cuh"

DEVICE u32 float_to_bfloat(float value) {
  const u32 bits = __float_as_uint(value);
  // To nearest, ties to even. The carry would turn some NaNs into numbers.
  return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

DEVICE u32 pack_halves(float low, float high) {
  return BEFORE_AMPERE ? float_to_half(low) | u32(float_to_half(high)) << 16 : floats_to_halves(low, high);
}

template <int TYPE = ELEMENT>
DEVICE u32 pack_pair(float low, float high) {
  if (TYPE != BF16) return pack_halves(low, high);
  return BEFORE_AMPERE ? float_to_bfloat(low) | float_to_bfloat(high) << 16 : floats_to_bfloats(low, high);
}

template <int TYPE = ELEMENT>
DEVICE float2 unpack_pair(u32 bits) {
  if (TYPE == FP16) return halves_to_floats(bits);
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u)};
}

DEVICE Element to_element(float value) { return ELEMENT == FP32 ? Element(value) : Element(pack_pair(value, 0)); }

DEVICE float to_float(Element value) { return ELEMENT == FP32 ? float(value) : unpack_pair(u32(value)).x; }

template <int TYPE = ELEMENT>
DEVICE StoredRun pack(const Run& run) {
  const float* v = run.value;
  StoredRun stored;
#if ELEMENT == FP32
#pragma unroll
  for (int i = 0; i < RUN; i++) stored.element[i] = v[i];
#else
  const auto pair = [v](int i) { return pack_pair<TYPE>(v[i], v[i + 1]); };
  stored.bits[0] = {pair(0), pair(2), pair(4), pair(6)};
#endif
  return stored;
}

// A norm bounds its result, so in a bf16 network that may be kept in fp16, for a convolution with fp16 operands.
DEVICE StoredRun pack(const Run& run, bool as_fp16) { return ELEMENT == BF16 && as_fp16 ? pack<FP16>(run) : pack(run); }

DEVICE Run unpack(const StoredRun& stored) {
#if ELEMENT == FP32
  const float* v = stored.element;
  return {{v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]}};
#else
  const uint4 bits = stored.bits[0];
  const float2 a = unpack_pair(bits.x), b = unpack_pair(bits.y), c = unpack_pair(bits.z), d = unpack_pair(bits.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
#endif
}

// a + SIGN * b, for a run of a convolution's 16-bit operands.
template <int SIGN>
DEVICE uint4 add_operands(uint4 a, uint4 b) {
  const auto add = [](u32 x, u32 y) { return OPERANDS == FP16 ? add_halves<SIGN>(x, y) : add_bfloats<SIGN>(x, y); };
  return {add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w)};
}

DEVICE StoredRun load_once(const Element* first) {
#if BEFORE_AMPERE
  return load_run(reinterpret_cast<const StoredRun*>(first));
#else
  return {{load_past_l1(first)}};
#endif
}

DEVICE Run load_constants(const float* first) {
  const float4 a = __ldg(reinterpret_cast<const float4*>(first));
  const float4 b = __ldg(reinterpret_cast<const float4*>(first) + 1);
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

DEVICE float sum_of_squares(const Run& run, float sum) {
#pragma unroll
  for (int i = 0; i < RUN; i++) sum = fmaf(run.value[i], run.value[i], sum);
  return sum;
}

// 1 / length of a pixel whose channels are spread over LANES neighbouring lanes.
template <int LANES>
DEVICE float inverse_length(float lane_sum_of_squares, float epsilon) {
  float sum = lane_sum_of_squares;
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  return rsqrtf(sum + epsilon);
}

// silu(2h) = h + h * tanh(h): one special-function call, where exp and a division need two.
DEVICE float silu_of_twice(float h) {
  return BEFORE_AMPERE ? __fdividef(2 * h, 1 + __expf(-2 * h)) : fmaf(h, fast_tanh(h), h);
}

DEVICE float normalise(float value, float inverse_length, float gain, float shift, bool silu) {
  const float share = silu ? 0.5f : 1.f;
  const float scaled = fmaf(value * (share * inverse_length), gain, share * shift);
  const float activated = silu_of_twice(scaled);
  return silu ? activated : scaled;
}

DEVICE Run normalise(const Run& run, float inverse_length, const Run& gain, const Run& shift, bool silu) {
  Run result;
#pragma unroll
  for (int i = 0; i < RUN; i++)
    result.value[i] = normalise(run.value[i], inverse_length, gain.value[i], shift.value[i], silu);
  return result;
}
