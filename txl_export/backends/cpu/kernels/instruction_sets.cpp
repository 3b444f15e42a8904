// Chooses among the compiled kernels at run time.
#include <string.h>

#include "../txl.h"
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace txl {
namespace isa {
extern const Kernels portable, avx2, avx2_vnni, avx512, avx512_vnni, avx512_bf16, amx, neon,
    neon_dot;
}

namespace {

// Linux wants to be asked first, because these registers make every signal's frame larger.
[[maybe_unused]] bool may_use_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

const Kernels* supported(int index) {
  const Kernels* found[8];
  int count = 0;
#if defined(__x86_64__)
  auto all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a = 0, b = 0, c = 0, d = 0, saved = 0, features = 0, more = 0, matrix = 0, newest = 0;
  __get_cpuid(1, &a, &b, &c, &d);
  const bool avx = all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C);
  // The system has to save the wide registers too.
  if (avx) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (__get_cpuid_count(7, 0, &a, &features, &more, &matrix) && a >= 1) {
    __get_cpuid_count(7, 1, &newest, &b, &c, &d);
  }
  const bool avx2 = all(saved, 0x6) && all(features, bit_AVX2);
  const bool avx512 = avx2 && all(saved, 0xe6) &&
                      all(features, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  const bool vnni = avx512 && all(more, bit_AVX512VNNI);
  const bool bf16 = vnni && all(newest, 1 << 5);
  const bool amx = bf16 && all(saved, 3 << 17) && all(matrix, 1 << 22 | 3 << 24);
  if (amx && may_use_amx()) found[count++] = &isa::amx;
  // Since Sapphire Rapids, Intel's vector registers multiply bf16 more slowly than fp32.
  __get_cpuid(0, &a, &b, &c, &d);
  const bool slow_bf16 = b == signature_INTEL_ebx && all(newest, 1 << 4);
  if (bf16 && !slow_bf16) found[count++] = &isa::avx512_bf16;
  if (vnni) found[count++] = &isa::avx512_vnni;
  if (bf16 && slow_bf16) found[count++] = &isa::avx512_bf16;
  if (avx512) found[count++] = &isa::avx512;
  if (avx2 && all(newest, 1 << 4)) found[count++] = &isa::avx2_vnni;
  if (avx2) found[count++] = &isa::avx2;
#elif defined(__aarch64__)
#if defined(__linux__)
  if (getauxval(AT_HWCAP) & 1 << 20) found[count++] = &isa::neon_dot;  // HWCAP_ASIMDDP
#elif defined(__APPLE__)
  found[count++] = &isa::neon_dot;
#endif
  found[count++] = &isa::neon;
#endif
  found[count++] = &isa::portable;
  return index >= 0 && index < count ? found[index] : nullptr;
}

}  // namespace

const Kernels* find_kernels(const char* name) {
  const Kernels* kernels;
  for (int i = 0; (kernels = supported(i)) && name && strcmp(name, kernels->name) != 0;) ++i;
  return kernels;
}

// What outgrows the cache only evicts the small things that each step reuses. On Zen 2, keeping it
// out saves a fifth of an int8 token's time. No other CPU has been measured.
bool prefers_non_temporal([[maybe_unused]] size_t bytes) {
#if defined(__x86_64__)
  constexpr size_t kLargestCache = 16 << 20;
  unsigned a = 0, b, c, d;
  if (__get_cpuid(1, &a, &b, &c, &d) && (a & 0xff00f00) == 0x800f00) return bytes > kLargestCache;
#endif
  return false;
}

}  // namespace txl

const char* txl_instruction_set(int index) {
  const txl::Kernels* kernels = txl::supported(index);
  return kernels ? kernels->name : nullptr;
}
