// The library that LAMMPS loads. It uses only LAMMPS's C functions, which all versions have, and loads the pair style
// if that was built for this version. Another version lays out its classes differently, and would crash.
#include "build.h"

#include <cstdio>
#include <dlfcn.h>
#include <string>

extern "C" int lammps_version(void *lammps);
extern "C" int lammps_extract_setting(void *lammps, const char *name);

namespace {

void decline(void *lammps, const std::string &reason)
{
  if (lammps_extract_setting(lammps, "universe_rank") <= 0)
    fprintf(stderr, "hvdtrain: the pair style is not loaded. %s\n", reason.c_str());
}

std::string path_beside_this_library(const std::string &name)
{
  Dl_info library;
  dladdr(reinterpret_cast<void *>(decline), &library);
  const std::string path = library.dli_fname;
  return path.substr(0, path.rfind('/') + 1) + name;
}

}    // namespace

extern "C" void lammpsplugin_init(void *lammps, void *handle, void *register_style)
{
  if (lammps_version(lammps) != BUILT_FOR_VERSION)
    return decline(lammps,
                   "It was built for LAMMPS of " + std::to_string(BUILT_FOR_VERSION) + ", but this one is of " +
                       std::to_string(lammps_version(lammps)) +
                       ". Build it for this one with `hvdtrain lammps --plugin --headers FOLDER`, where FOLDER is the "
                       "`src` of its source code.");

  void *library = dlopen(path_beside_this_library("pair.so").c_str(), RTLD_NOW);
  if (!library)
    return decline(lammps, std::string(dlerror()) + ". Build it with the compiler and the headers of this LAMMPS.");

  const int id_bytes = *static_cast<const int *>(dlsym(library, "hvdtrain_id_bytes"));
  if (lammps_extract_setting(lammps, "tagint") != id_bytes)
    return decline(lammps,
                   "Its atom IDs have another size than this LAMMPS's. Build it with CXXFLAGS=-DLAMMPS_BIGBIG if, and "
                   "only if, `lmp -h` lists that flag.");

  using Register = void (*)(void *, void *, void *);
  reinterpret_cast<Register>(dlsym(library, "hvdtrain_register"))(lammps, handle, register_style);
}
