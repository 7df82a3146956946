//! By default glibc returns a chunk's buffer to the kernel when it is freed, and the next chunk
//! then faults every page in again. What it keeps, it keeps in each thread's arena, so there is one.

#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
pub fn keep_chunk_buffers() {
    use libc::{M_ARENA_MAX, M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, mallopt};
    for (parameter, value) in
        [(M_ARENA_MAX, 1), (M_MMAP_THRESHOLD, 3 << 20), (M_TRIM_THRESHOLD, 6 << 20)]
    {
        // SAFETY: it takes only integers, and no other thread is allocating yet.
        unsafe { mallopt(parameter, value) };
    }
}

#[cfg(not(target_env = "gnu"))]
pub fn keep_chunk_buffers() {}
