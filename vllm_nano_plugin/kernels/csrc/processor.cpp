// Which instruction sets this processor and its operating system offer.
#include "nano.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace nano {

#if defined(__x86_64__)
namespace {

struct Leaf7 {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit Leaf7(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
};

bool has_instructions(IsaId isa) {
  constexpr unsigned kVexVnni = 1u << 4, kTileAndInt8 = 3u << 24;
  const bool avx2 = __builtin_cpu_supports("avx2");
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq");
  const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  switch (isa) {
    case kAvx2: return avx2;
    case kAvxVnni: return avx2 && Leaf7(1).eax & kVexVnni;
    case kAvx512: return avx512;
    case kAvx512Vnni: return avx512_vnni;
    case kAmx: return avx512_vnni && (Leaf7(0).edx & kTileAndInt8) == kTileAndInt8;
    default: return false;
  }
}

bool linux_permits_tiles() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace

const Routines& routines(IsaId isa) {
  static const Routines* const by_isa[] = {&kAvx2Routines, &kAvxVnniRoutines, &kAvx512VnniRoutines, &kAvx512Routines,
                                           &kAmxRoutines};
  return *by_isa[isa];
}

NANO_API Support nano_support(IsaId isa) {
  if (!has_instructions(isa)) return kAbsent;
  if (!routines(isa).multiply) return kNotBuilt;
  return isa == kAmx && !linux_permits_tiles() ? kNotPermitted : kUsable;
}

#elif defined(__aarch64__)

const Routines& routines(IsaId) { return kSdotRoutines; }

NANO_API Support nano_support(IsaId isa) { return isa == kSdot && getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? kUsable : kAbsent; }

#else
#error "The kernels are for x86-64 and AArch64. The package installs without them."
#endif

}  // namespace nano
