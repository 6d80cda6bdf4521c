# Finds the NIXL library that agents load unless told otherwise: under NIXL_ROOT, in the nixl-cu13
# wheel of the Python in use, or on the system. It is optional, and nothing links against it.

if(NOT SKBUILD)
  if(NOT NIXL_ROOT AND Python_Interpreter_FOUND)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
        "import importlib.util as u, pathlib as p; print(p.Path(u.find_spec('nixl_cu13').origin).parents[1])"
      OUTPUT_VARIABLE packages OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  find_library(KVFERRY_NIXL_LIBRARY libnixl_capi.so
    HINTS "${NIXL_ROOT}/lib" "${packages}/.nixl_cu13.mesonpy.libs" NO_CACHE)
endif()
if(NOT KVFERRY_NIXL_LIBRARY)
  set(KVFERRY_NIXL_LIBRARY libnixl_capi.so)
endif()
