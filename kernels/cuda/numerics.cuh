// 16-bit storage and the epilogue's arithmetic, without the toolkit's headers.
// The host defines ELEMENT_IS_BF16 as 1 (bf16) or 0 (fp16).
#pragma once

#define DEVICE __device__ __forceinline__

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
using Element = unsigned short;

// Channels move eight at a time, which is one 16-byte access.
constexpr int RUN = 8;

struct Run {
  float value[RUN];
};

DEVICE u32 pack_pair(float low, float high) {
  u32 bits;
#if ELEMENT_IS_BF16
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
#else
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
#endif
  return bits;
}

DEVICE float2 unpack_pair(u32 bits) {
  float2 pair;
#if ELEMENT_IS_BF16
  pair.x = __uint_as_float(bits << 16);
  pair.y = __uint_as_float(bits & 0xffff0000u);
#else
  asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(pair.x), "=f"(pair.y)
      : "r"(bits));
#endif
  return pair;
}

DEVICE uint4 pack(const Run& run) {
  const float* v = run.value;
  return make_uint4(pack_pair(v[0], v[1]), pack_pair(v[2], v[3]), pack_pair(v[4], v[5]), pack_pair(v[6], v[7]));
}

DEVICE Run unpack(uint4 bits) {
  const float2 a = unpack_pair(bits.x), b = unpack_pair(bits.y), c = unpack_pair(bits.z), d = unpack_pair(bits.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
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
DEVICE float inverse_length(float lane_sum_of_squares) {
  float sum = lane_sum_of_squares;
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  return rsqrtf(sum + 1e-24f);
}

// silu(v) = h + h * tanh(h) with h = v / 2: one special-function call, where exp and a division need two.
DEVICE Run normalise(const Run& run, float inverse_length, const Run& gain, bool silu) {
  const float scale = silu ? 0.5f * inverse_length : inverse_length;
  Run result;
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    const float h = run.value[i] * scale * gain.value[i];
    float tanh_h;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh_h) : "f"(h));
    result.value[i] = silu ? fmaf(h, tanh_h, h) : h;
  }
  return result;
}
