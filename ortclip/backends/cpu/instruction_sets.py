"""The builds of the kernels. setup.py reads this file too, so it imports nothing."""

_AVX2 = ["-mavx2", "-mfma"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"]
# By name: the bits in a vector, and the compiler's flags. Each needs all that those before it need.
X86_64 = {
    "sse2": (128, []),
    "avx2": (256, _AVX2),
    "avx512": (512, _AVX512),
    "avx512_bf16": (512, [*_AVX512, "-mavx512bf16"]),
}


def instruction_sets(platform: str) -> dict[str, tuple[int, list[str]]]:
    """For a wheel's platform tag, or for what `sysconfig.get_platform` gives."""
    if platform.endswith(("x86_64", "amd64")):
        return X86_64
    return {"neon" if platform.endswith(("aarch64", "arm64")) else "baseline": (128, [])}
