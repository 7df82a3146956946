// Shell source that exercises one part of POSIX in an empty directory, and prints what it saw.

import { python } from "./workspaces.ts";

const PRELUDE = `
import ctypes, errno, fcntl, mmap, os, socket, stat, time
libc = ctypes.CDLL(None, use_errno=True)
def attempt(action, *args):
    try: return action(*args)
    except OSError as error: return errno.errorcode[error.errno]
def write(path, text):
    with open(path, "w") as file: file.write(text)
def read(path):
    with open(path) as file: return file.read()
def create(path): return os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
`;
const py = (source: string) => python(PRELUDE + source);

const LISTING = String.raw`find . -printf '%p %y %m %l' \( -type f -printf ' %n %s %Ts\n' -o -printf '\n' \) | sort`;
const LINKED_TREE = `mkdir -p src/d src/closed; echo a > src/a; ln src/a src/d/hard; ln -s ../a src/d/soft; ln -s gone src/dangling
  echo b > src/closed/b; chmod 755 src/a; chmod 444 src/closed/b; chmod 555 src/closed; touch -d @1234567890 src/a src/closed/b`;

export const PROBES: Record<string, string> = {
  "make rebuilds after an edit, and only then": `echo 'int main() { return 1; }' > m.c; make m; make m
    sleep 0.02; echo 'int main() { return 2; }' > m.c; make m; ./m || echo $?`,

  "cp keeps modes and times": `echo x > a; chmod 755 a; touch -d @1000.123456789 a; cp -a a b; stat -c '%a %.9Y' b`,

  "tar and rsync keep links": `${LINKED_TREE}; tar -cf "$TMPDIR/links.tar" src; mkdir out; tar -xpf "$TMPDIR/links.tar" -C out
    rsync -aH src/ copy/; echo "sent again: $(rsync -aHi src/ copy/)"; ${LISTING}`,

  "files that are created read-only can be written": py(`
fd = os.open("f", os.O_RDWR | os.O_CREAT, 0o444)
print(os.write(fd, b"abc"), attempt(os.ftruncate, fd, 2), attempt(os.open, "f", os.O_WRONLY), read("f"))
os.chmod("f", 0); print(os.pwrite(fd, b"z", 5), os.pread(fd, 9, 0), attempt(os.fsync, fd)); os.chmod("f", 0o444)`),

  "modes follow umask and set-id rules": `umask 027; touch a; mkdir b; mkfifo c; mkdir g; chmod 2770 g; mkdir g/sub
    echo x > s; chmod 6755 s; cp -p s t; echo y >> s; : > t; stat -c '%n %a' a b c g/sub s t`,

  "extended attributes": py(`
write("f", "x"); os.mkdir("d")
for path in "f", "d":
    print(attempt(os.getxattr, path, "user.a"), attempt(os.setxattr, path, "user.a", b"v" * 300), len(os.getxattr(path, "user.a")))
    print(attempt(os.setxattr, path, "user.a", b"", os.XATTR_CREATE), attempt(os.setxattr, path, "user.b", b"", os.XATTR_REPLACE))
    print([name for name in os.listxattr(path) if name.startswith("user.")], attempt(os.setxattr, path, "trusted.a", b""))
    print(attempt(os.removexattr, path, "user.a"), attempt(os.removexattr, path, "user.a"))`),

  ACLs: `umask 077; mkdir d; setfacl -m d:u:daemon:rwx,d:o::rx d; touch d/inherits plain; mkdir d/sub
    setfacl -m u:daemon:rw plain; cp -p plain copy; chmod g-w copy; stat -c '%n %a' d/* plain copy; getfacl -n d/* plain copy
    setfacl -k d; touch d/masked; setfacl -b plain; ls -ld d d/* plain copy | cut -c 1-11`,

  "hard links share one stable inode": py(`
write("a", "1"); inode = os.stat("a").st_ino; os.mkdir("d"); os.link("a", "d/b"); write("d/b", "22")
print(read("a"), os.stat("a").st_nlink, os.stat("d/b").st_ino == inode, [e.inode() == inode for e in os.scandir("d")])
os.rename("a", "d/b"); print(sorted(os.listdir(".")))
os.unlink("a"); os.rename("d", "e"); print(os.stat("e/b").st_nlink, os.stat("e/b").st_ino == inode, attempt(os.link, "e", "x"))
with open("e/b", "a") as file: file.write("3")
os.symlink("e", "s"); os.link("s", "t", follow_symlinks=False); print(read("t/b"), os.lstat("s").st_nlink, os.stat(".").st_nlink)`),

  "rename flags": py(`
def rename(old, new, flags): return libc.renameat2(-100, old.encode(), -100, new.encode(), flags) and errno.errorcode[ctypes.get_errno()]
write("a", "A"); write("b", "B"); os.makedirs("d/sub"); write("d/sub/f", "F"); os.mkdir("empty")
print(rename("a", "b", 1), rename("a", "c", 1), rename("b", "c", 2), read("b"), read("c"), rename("b", "absent", 2))
print(rename("b", "d", 2), read("d"), read("b/sub/f")); write("b/sub/f", "G")
print(rename("empty", "b", 0), rename("b", "b/sub/x", 0), rename("b", "c", 0), rename("b", "empty", 0), read("empty/sub/f"))`),

  "times have nanoseconds, and move when they should": py(`
write("f", "x"); os.symlink("f", "l")
for times in (1, 1_234_567_891_234_567_891), (-1_500_000_000, -2_000_000_001), (4_000_000_000_000_000_001,) * 2:
    os.utime("f", ns=times); os.utime("l", ns=times, follow_symlinks=False)
    print(os.stat("f").st_atime_ns, os.stat("f").st_mtime_ns, os.lstat("l").st_mtime_ns)
def moved(action):
    os.utime("f", (0, 0)); os.utime(".", (0, 0)); ctime = os.stat("f").st_ctime_ns; time.sleep(0.02); action()
    return os.stat("f").st_mtime > 0, os.stat("f").st_ctime_ns > ctime, os.stat(".").st_mtime > 0
for action in (lambda: os.write(create("f"), b"y"), lambda: os.truncate("f", 9), lambda: open("f", "w").close(),
               lambda: open("f", "w").close(), lambda: os.chmod("f", 0o600), lambda: os.link("f", "g"), lambda: os.unlink("g"), lambda: read("f")):
    print(moved(action))`),

  "files live on while they are open": py(`
write("f", "old"); fd = create("f"); write("new", "new"); os.rename("new", "f")
print(os.pread(fd, 9, 0), os.fstat(fd).st_nlink, read("f"), os.listdir("."))
os.mkdir("d"); fd = create("d/g"); os.unlink("d/g"); os.rmdir("d")
os.write(fd, b"x" * 70000); os.ftruncate(fd, 5); os.fchmod(fd, 0o600); os.fsync(fd); os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
print(os.pread(fd, 9, 0), oct(os.fstat(fd).st_mode), read(f"/proc/self/fd/{fd}"), os.listdir("."))
os.mkdir("e"); os.chdir("e"); os.rmdir("../e"); print(attempt(create, "x"), os.listdir("."), stat.S_ISDIR(os.stat(".").st_mode))`),

  O_TMPFILE: py(`
fd = os.open(".", os.O_TMPFILE | os.O_RDWR, 0o640); os.write(fd, b"before "); print(os.listdir("."), os.fstat(fd).st_nlink)
print(libc.linkat(-100, f"/proc/self/fd/{fd}".encode(), -100, b"named", 0x400)); os.write(fd, b"after")
print(read("named"), oct(os.stat("named").st_mode), os.stat("named").st_nlink)`),

  "shared mappings": py(`
fd = create("f"); os.ftruncate(fd, 600_000); view = mmap.mmap(fd, 600_000)
if os.fork() == 0: mmap.mmap(create("f"), 600_000)[550_000:550_005] = b"child"; os._exit(0)
os.wait(); os.pwrite(fd, b"write", 10); view[20:25] = b"store"
print(view[550_000:550_005], view[10:15], os.pread(fd, 5, 20)); view.close()`),

  locks: py(`
def elsewhere(lock, *args):
    if os.fork() == 0: print(attempt(lock, create("f"), fcntl.LOCK_EX | fcntl.LOCK_NB, *args)); os._exit(0)
    os.wait()
fd = create("f"); fcntl.flock(fd, fcntl.LOCK_SH); fcntl.lockf(fd, fcntl.LOCK_EX, 10)
elsewhere(fcntl.flock); elsewhere(fcntl.lockf, 5); elsewhere(fcntl.lockf, 5, 10)
os.close(fd); elsewhere(fcntl.flock); elsewhere(fcntl.lockf, 5)`),

  "sparse and large files": py(`
fd = create("f"); os.pwrite(fd, b"a", 0); os.pwrite(fd, b"z", 5 << 30)
print(os.fstat(fd).st_size, os.pread(fd, 4, (5 << 30) - 2), os.fstat(fd).st_blocks < 10_000)
print(os.lseek(fd, 0, os.SEEK_HOLE) <= 2 << 20, os.lseek(fd, 4 << 20, os.SEEK_DATA), attempt(os.lseek, fd, 6 << 30, os.SEEK_DATA))
os.ftruncate(fd, 1_200_000); print(os.pread(fd, 2, 0))`),

  fallocate: `yes | head -c 1200000 > f; fallocate -p -o 500000 -l 100000 f; fallocate -n -l 3M f; cksum f
    fallocate -l 2M g; stat -c '%s' f g; test "$(stat -c %b g)" -ge 4096`,

  "copy_file_range and sendfile": py(`
write("a", "0123456789" * 70_000); write("b", "x" * 20); a, b = create("a"), create("b"); read("b")
print(os.copy_file_range(a, b, 5, 2, 10), read("b"), os.copy_file_range(a, b, 600_000, 0, 18), os.stat("b").st_size)
print(os.sendfile(create("c"), a, 3, 4), read("c"))`),

  "appends from many writers": `for w in 1 2 3 4; do (for i in $(seq 100); do echo "$w $i" >> log; done) & done; wait; sort log | cksum`,

  "FIFOs and sockets": `mkfifo p; echo piped > p & cat p; ${py(`
server = socket.socket(socket.AF_UNIX); server.bind("s"); server.listen(); client = socket.socket(socket.AF_UNIX); client.connect("s")
client.send(b"hi"); print(server.accept()[0].recv(9), attempt(os.mknod, "device", stat.S_IFCHR, os.makedev(1, 3)))`)}; stat -c %F p s`,

  "readdir while the directory changes": py(`
names = {f"{'long-name-' * 5}{i}" for i in range(1500)}
for name in names: write(name, "")
seen = []
for entry in os.scandir("."):
    if entry.name in names:
        seen.append(entry.name); os.unlink(entry.name)
        if len(seen) % 100 == 0: write(f"new{len(seen)}", ""); os.listdir(".")
print(len(seen), set(seen) == names, len(os.listdir(".")))`),

  errors: py(`
os.makedirs("d/e"); write("f", ""); os.symlink("loop", "loop"); os.mkdir("shut", 0o500)
print(attempt(os.rmdir, "d"), attempt(os.unlink, "d"), attempt(os.mkdir, "f"), attempt(read, "f/x"), attempt(read, "loop"))
print(attempt(write, "n" * 256, ""), attempt(write, "n" * 255, ""), attempt(write, "shut/f", ""), attempt(os.chown, "f", 0, 0))
os.symlink("t" * 4000, "long"); print(len(os.readlink("long")), attempt(os.readlink, "f"), attempt(os.fsync, os.open("d", 0)))`),
};
