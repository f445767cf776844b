# Triton's (back end, architecture, warp size), and the shared memory that one program may have.
TARGETS = {
    "sm_80": (("cuda", 80, 32), 163 << 10),
    "sm_86": (("cuda", 86, 32), 99 << 10),
    "sm_89": (("cuda", 89, 32), 99 << 10),
    "sm_90": (("cuda", 90, 32), 227 << 10),
    "sm_100": (("cuda", 100, 32), 227 << 10),
    "sm_120": (("cuda", 120, 32), 99 << 10),
    "gfx942": (("hip", "gfx942", 64), 64 << 10),
}
# The tuned kernels' target, and AMD's, which has the least shared memory.
# `make cross-compile` takes the others too.
ALWAYS = ("sm_90", "gfx942")
