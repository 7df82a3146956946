//! The root process: reads settings, mounts, binds, and keeps the workers running.
