/* Preloaded into a broker. Each sync adds a byte to the file $SYNCS, and fails if that file is gone. */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static int counted(long call, int fd) {
    int tally = open(getenv("SYNCS"), O_WRONLY | O_APPEND);
    if (tally < 0 || write(tally, ".", 1) != 1 || close(tally) != 0) {
        errno = EIO;
        return -1;
    }
    return syscall(call, fd);
}

int fsync(int fd) { return counted(SYS_fsync, fd); }

int fdatasync(int fd) { return counted(SYS_fdatasync, fd); }
