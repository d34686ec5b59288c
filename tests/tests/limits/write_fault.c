// An LD_PRELOAD library that makes calls on chosen files fail. See write_fault.rs.
//
// While the file $APPLYONCE_FAULT_RULE exists, it holds "CALL PATH_PART ERRNO ORDINAL". With an
// ordinal of 0 every matching call fails, and otherwise only that one. Each matching call appends a
// byte to $APPLYONCE_FAULT_MATCHES, and each injected error one to $APPLYONCE_FAULT_HITS.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

// LMDB writes whole pages, except when it updates a meta page.
#define MAX_META_BYTES 511

// Appends a byte to the file that `variable` names, and returns the file's new size.
static off_t increment_counter(const char *variable) {
    int fd = open(getenv(variable), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    syscall(SYS_write, fd, "x", 1);
    off_t count = lseek(fd, 0, SEEK_CUR);
    close(fd);
    return count;
}

// Returns the errno to inject into `call` on `fd`, or 0.
static int get_injected_errno(const char *call, int fd) {
    const char *rule_path = getenv("APPLYONCE_FAULT_RULE");
    int saved_errno = errno;
    int rule_fd = rule_path && fd >= 0 ? open(rule_path, O_RDONLY | O_CLOEXEC) : -1;
    errno = saved_errno;
    if (rule_fd < 0) return 0;
    char rule[256] = {0}, rule_call[32], path_part[128], link[64], path[4096] = {0};
    ssize_t rule_bytes = read(rule_fd, rule, sizeof rule - 1);
    close(rule_fd);
    int error, ordinal;
    if (rule_bytes <= 0) return 0;
    if (sscanf(rule, "%31s %127s %d %d", rule_call, path_part, &error, &ordinal) != 4) return 0;
    if (strcmp(call, rule_call) != 0) return 0;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) < 0 || !strstr(path, path_part)) return 0;
    if (ordinal != 0 && increment_counter("APPLYONCE_FAULT_MATCHES") != ordinal) return 0;
    increment_counter("APPLYONCE_FAULT_HITS");
    return error;
}

#define FAIL_IF_INJECTED(call, fd)                \
    do {                                          \
        int error = get_injected_errno(call, fd); \
        if (error) return errno = error, -1;      \
    } while (0)

ssize_t write(int fd, const void *bytes, size_t count) {
    FAIL_IF_INJECTED("write", fd);
    return syscall(SYS_write, fd, bytes, count);
}

ssize_t writev(int fd, const void *vectors, int count) {
    FAIL_IF_INJECTED("write", fd);
    return syscall(SYS_writev, fd, vectors, count);
}

ssize_t pwrite(int fd, const void *bytes, size_t count, off_t offset) {
    FAIL_IF_INJECTED("write", fd);
    if (count <= MAX_META_BYTES) {
        FAIL_IF_INJECTED("meta-write", fd);
        int error = get_injected_errno("meta-sync", fd);
        if (error) {
            // The synchronous update reaches the page cache, and LMDB's attempt to undo it fails.
            if (fcntl(fd, F_GETFL) & O_DSYNC) syscall(SYS_pwrite64, fd, bytes, count, offset);
            return errno = error, -1;
        }
    }
    return syscall(SYS_pwrite64, fd, bytes, count, offset);
}

ssize_t pwrite64(int fd, const void *bytes, size_t count, off64_t offset) {
    return pwrite(fd, bytes, count, offset);
}

int fsync(int fd) {
    FAIL_IF_INJECTED("sync", fd);
    return syscall(SYS_fsync, fd);
}

int fdatasync(int fd) {
    FAIL_IF_INJECTED("sync", fd);
    return syscall(SYS_fdatasync, fd);
}

static long map_unless_injected(void *address, size_t bytes, int protection, int flags, int fd,
                                off_t offset) {
    FAIL_IF_INJECTED("map", fd);
    return syscall(SYS_mmap, address, bytes, protection, flags, fd, offset);
}

// Only `mmap`, which LMDB calls. Rust calls `mmap64`, so the adapter's probe for address space
// succeeds, as it does when another thread takes that space just afterwards.
void *mmap(void *address, size_t bytes, int protection, int flags, int fd, off_t offset) {
    return (void *)map_unless_injected(address, bytes, protection, flags, fd, offset);
}
