// Runs one work-item. With no arguments, fills the kernel's shared memory with NaNs instead.
typedef void (*HostKernel)(void **args);

// Says what went wrong, or gives NULL.
const char *run_grid(HostKernel kernel, void **args, const unsigned *grid, const unsigned *group);
