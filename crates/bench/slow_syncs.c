/* Preloaded into the gateway, this makes each sync a millisecond longer. */
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int file) {
    usleep(1000);
    return syscall(SYS_fsync, file);
}

int fdatasync(int file) {
    usleep(1000);
    return syscall(SYS_fdatasync, file);
}
