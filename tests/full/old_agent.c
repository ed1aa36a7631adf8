// Boots the agent of 0.1.0 on today's host, which puts only one static program in the initramfs.
// This program holds the files from old_agent.sh, and lays them out where that agent expects them.
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#define UNPACK(symbol, name)                                                                       \
    extern const char symbol##_start[], symbol##_end[];                                            \
    __asm__(".pushsection .rodata\n" #symbol "_start: .incbin \"" name "\"\n" #symbol "_end:\n"    \
            ".popsection");                                                                        \
    unpack("/agent/" name, symbol##_start, symbol##_end)

static void unpack(const char *path, const char *start, const char *end) {
    unlink(path);
    int file = open(path, O_WRONLY | O_CREAT, 0755);
    if (write(file, start, end - start) != end - start) {
        perror(path);
    }
    close(file);
}

int main(int argc, char **argv) {
    // The host also runs this program to retrofit a guest, which the old agent cannot do.
    if (getpid() != 1 || argc < 2) {
        return 1;
    }
    UNPACK(agent, "paddock-guest");
    UNPACK(loader, "ld.so");
    UNPACK(libc, "libc.so.6");
    UNPACK(libm, "libm.so.6");
    UNPACK(libgcc, "libgcc_s.so.1");
    execl("/agent/ld.so", "ld.so", "--library-path", "/agent", "/agent/paddock-guest", argv[1], (char *)NULL);
    perror("/agent/ld.so");
    return 1;
}
