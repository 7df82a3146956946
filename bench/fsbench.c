// File work with next to no cost of its own. Each operation checks its result and prints milliseconds.

#define _GNU_SOURCE
#include <dirent.h>
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MIB (1 << 20)
#define SMALL_FILE 2048
#define PAGE 4096
#define CHECK(condition) ((condition) ? (void)0 : err(1, "line %d: %s", __LINE__, #condition))

static long block[MIB / sizeof(long)];

static double clock_ms(clockid_t clock) {
    struct timespec now;
    return clock_gettime(clock, &now) ? 0 : now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

// Every page differs, so that nothing is saved by storing equal chunks once.
static void write_stamped(int fd, long stamp, long size) {
    for (long at = 0; at < size; at += PAGE) block[at / sizeof(long)] = stamp * MIB + at;
    CHECK(write(fd, block, size) == size);
}

static void read_stamped(int fd, long stamp, long size) {
    CHECK(read(fd, block, size) == size);
    for (long at = 0; at < size; at += PAGE) CHECK(block[at / sizeof(long)] == stamp * MIB + at);
}

static const char *name(const char *dir, long number) {
    static char path[PAGE];
    snprintf(path, sizeof path, "%s/f%ld", dir, number);
    return path;
}

static int open_file(const char *path, int flags) {
    int fd = open(path, flags, 0644);
    if (fd < 0) err(1, "%s", path);
    return fd;
}

static void create_files(const char *dir, long count, long size) {
    CHECK(mkdir(dir, 0755) == 0);
    for (long i = 0; i < count; i++) {
        int fd = open_file(name(dir, i), O_WRONLY | O_CREAT | O_TRUNC);
        if (size) write_stamped(fd, i, size);
        CHECK(close(fd) == 0);
    }
}

static void read_files(const char *dir, long count) {
    for (long i = 0; i < count; i++) {
        int fd = open_file(name(dir, i), O_RDONLY);
        read_stamped(fd, i, SMALL_FILE);
        CHECK(close(fd) == 0);
    }
}

static void unlink_files(const char *dir, long count) {
    for (long i = 0; i < count; i++) CHECK(unlink(name(dir, i)) == 0);
    CHECK(rmdir(dir) == 0);
}

static void list_files(const char *path, long count) {
    DIR *dir = opendir(path);
    CHECK(dir);
    struct stat status;
    for (struct dirent *entry; (entry = readdir(dir));) {
        CHECK(fstatat(dirfd(dir), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0);
        count -= S_ISREG(status.st_mode);
    }
    CHECK(count == 0);
}

static void write_blocks(int fd, long count, long size) {
    for (long i = 0; i < count; i++) write_stamped(fd, i, size);
    CHECK(close(fd) == 0);
}

static void read_blocks(int fd, long count) {
    for (long i = 0; i < count; i++) read_stamped(fd, i, MIB);
    CHECK(read(fd, block, 1) == 0);
}

// Appends to `path` until it is removed by another process. Returns the longest wait for one write.
static double longest_stall(const char *path) {
    int fd = open_file(path, O_WRONLY | O_CREAT | O_APPEND);
    double longest = 0;
    for (struct stat status = {.st_nlink = 1}; status.st_nlink; usleep(500)) {
        double began = clock_ms(CLOCK_MONOTONIC);
        CHECK(write(fd, "x", 1) == 1 && fstat(fd, &status) == 0);
        double took = clock_ms(CLOCK_MONOTONIC) - began;
        if (took > longest) longest = took;
    }
    return longest;
}

// A process's own CPU time and that of the children it has reaped; 0 if it is gone.
static double cpu_ms(pid_t pid) {
    char path[64], line[1024];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "r");
    clockid_t clock;
    long user, system;
    if (!file || !fgets(line, sizeof line, file) || clock_getcpuclockid(pid, &clock)) return 0;
    fclose(file);
    CHECK(sscanf(strrchr(line, ')'), ") %*c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %ld %ld", &user, &system) == 2);
    return clock_ms(clock) + (user + system) * 1e3 / sysconf(_SC_CLK_TCK);
}

static void evict(char **paths) {
    for (; *paths; paths++) {
        int fd = open_file(*paths, O_RDONLY);
        CHECK(posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED) == 0 && close(fd) == 0);
    }
}

static void run_shell(const char *source) {
    pid_t child = vfork();
    if (child == 0) {
        dup2(STDERR_FILENO, STDOUT_FILENO);
        execl("/bin/sh", "sh", "-ec", source, NULL);
        _exit(127);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(int argc, char **argv) {
    if (argc < 3) errx(2, "usage: fsbench OPERATION PATH [COUNT]");
    const char *operation = argv[1], *path = argv[2];
    long count = argc > 3 ? atol(argv[3]) : 0;
    for (size_t i = 0; i < MIB / sizeof(long); i++) block[i] = random() << 33 ^ random() << 11 ^ random();

#define IS(word) (strcmp(operation, word) == 0)
    if (IS("emit")) {
        // Its own CPU time goes to `path`, to be taken off the daemon's.
        write_blocks(STDOUT_FILENO, count, MIB);
        return dprintf(open_file(path, O_WRONLY | O_CREAT), "%f\n", clock_ms(CLOCK_PROCESS_CPUTIME_ID)) < 0;
    }
    if (IS("stall")) return printf("%f\n", longest_stall(path)) < 0;
    if (IS("cpu")) {
        double sum = 0;
        for (int i = 2; i < argc; i++) sum += cpu_ms(atoi(argv[i]));
        return printf("%f\n", sum) < 0;
    }

    double began = clock_ms(CLOCK_MONOTONIC);
    if (IS("create")) create_files(path, count, SMALL_FILE);
    else if (IS("create-empty")) create_files(path, count, 0);
    else if (IS("read")) read_files(path, count);
    else if (IS("list")) list_files(path, count);
    else if (IS("unlink")) unlink_files(path, count);
    else if (IS("write-large")) write_blocks(open_file(path, O_WRONLY | O_CREAT | O_TRUNC), count, MIB);
    else if (IS("read-large")) read_blocks(open_file(path, O_RDONLY), count);
    else if (IS("append")) write_blocks(open_file(path, O_WRONLY | O_CREAT | O_APPEND), count, PAGE);
    else if (IS("rename")) CHECK(argc > 3 && rename(path, argv[3]) == 0);
    else if (IS("evict")) evict(argv + 2);
    else if (IS("time")) run_shell(path);
    else errx(2, "unknown operation %s", operation);
    return printf("%f\n", clock_ms(CLOCK_MONOTONIC) - began) < 0;
}
