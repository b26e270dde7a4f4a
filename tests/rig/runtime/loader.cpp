// Finds a kernel's code object, has retarget.py turn it into x86 code once, and loads that.
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <iostream>

#include "runtime.h"

namespace rig {
namespace {

[[noreturn]] void die(const std::string& why)
{
    std::cerr << "rig: " << why << std::endl;
    abort();
}

uint64_t read_u64(const char*& position)
{
    uint64_t value;
    memcpy(&value, position, sizeof value);
    position += sizeof value;
    return value;
}

// A code object serves a GPU of its own arch, if every feature that it names agrees.
bool serves(std::string_view target, const std::string& gpu)
{
    size_t colon = target.find(':');
    if (target.substr(0, colon) != gpu.substr(0, gpu.find(':'))) return false;
    while (colon != target.npos) {
        const size_t next = target.find(':', colon + 1);
        if (gpu.find(target.substr(colon, next - colon)) == gpu.npos) return false;
        colon = next;
    }
    return true;
}

std::string_view code_object(const char* bundle, const std::string& gpu)
{
    const char* position = bundle + strlen("__CLANG_OFFLOAD_BUNDLE__");
    for (uint64_t left = read_u64(position); left; left--) {
        const uint64_t offset = read_u64(position), size = read_u64(position), length = read_u64(position);
        const std::string_view id(position, length);
        position += length;
        if (const size_t at = id.find("--gfx"); at != id.npos && serves(id.substr(at + 2), gpu))
            return {bundle + offset, size};
    }
    return {};
}

void retarget(std::string_view code, const std::string& name, const std::string& output)
{
    const std::string input = output + "." + std::to_string(getpid()) + ".co";
    std::ofstream(input, std::ios::binary).write(code.data(), code.size());
    const char* command[] = {RIG_PYTHON, "-IS", RIG_RETARGET, RIG_LLVM, input.c_str(), name.c_str(), output.c_str(), nullptr};
    const char* environment[] = {"PATH=/usr/bin:/bin", nullptr};
    pid_t child;
    int status = -1;
    if (!posix_spawn(&child, command[0], nullptr, nullptr, (char**)command, (char**)environment))
        while (waitpid(child, &status, 0) < 0 && errno == EINTR) {}
    unlink(input.c_str());
    if (status) die("cannot retarget " + name);
}

}  // namespace

const Kernel* load_kernel(const char* bundle, const std::string& name, const std::string& arch)
{
    const std::string_view code = code_object(bundle, arch);
    if (code.empty()) return nullptr;
    const std::hash<std::string_view> hash;
    const std::string path = RIG_KERNELS "/" + std::to_string(hash(code)) + "-" + std::to_string(hash(name)) + ".so";
    if (access(path.c_str(), R_OK)) retarget(code, name, path);
    // Lazy: an intrinsic that we lack matters only if it is reached.
    void* library = dlopen(path.c_str(), RTLD_LAZY);
    if (!library) die(dlerror());
    return new Kernel{name,
                      reinterpret_cast<void (*)(void**)>(dlsym(library, "rig_entry")),
                      *static_cast<int*>(dlsym(library, "rig_wave_size")),
                      *static_cast<uint32_t*>(dlsym(library, "rig_launch_bound")),
                      *static_cast<int*>(dlsym(library, "rig_shared_count")),
                      static_cast<uint64_t*>(dlsym(library, "rig_shared_sizes")),
                      static_cast<char*>(dlsym(library, "rig_shared_slots"))};
}

}  // namespace rig
