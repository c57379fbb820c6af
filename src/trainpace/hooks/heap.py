"""Steadying of glibc's heap, from within a job that is already training."""

from __future__ import annotations

# From <malloc.h>, with the most that glibc takes for each.
_SETTINGS = {-1: (2 << 30) - 1, -3: 32 << 20}  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD
_MADV_COLLAPSE = 25  # from <asm-generic/mman-common.h>; Linux before 6.1 refuses it


def keep() -> None:
    """Never hand freed memory back to the kernel."""
    import ctypes

    for setting, value in _SETTINGS.items():
        ctypes.CDLL(None).mallopt(setting, value)


def use_huge_pages() -> None:
    """Which small pages a process gets decides which of its data compete for a place in the cache,
    and that luck lasts for the whole launch. A huge page covers the cache evenly.

    madvise(2) compacts memory to find them, and changes only what the heap holds now.
    """
    import ctypes

    with open("/proc/self/maps", "rb") as maps:
        spans = [line.split()[0] for line in maps if line.endswith(b" [heap]\n")]
    for span in spans:
        start, end = (int(address, 16) for address in span.split(b"-"))
        length = ctypes.c_size_t(end - start)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, _MADV_COLLAPSE)
