# Finds UCX's headers: under UCX_ROOT, in the libucx wheel of the Python in use, or on the system.
# Nothing links against UCX. Unless told otherwise, agents load the library under UCX_ROOT or the
# system's, since the wheel's has no RDMA.

if(KVFERRY_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python QUIET COMPONENTS Interpreter)
endif()

if(UCX_ROOT)
  find_library(KVFERRY_UCX_LIBRARY libucp.so.0 HINTS "${UCX_ROOT}/lib" NO_CACHE)
endif()
if(NOT KVFERRY_UCX_LIBRARY)
  set(KVFERRY_UCX_LIBRARY libucp.so.0)
endif()

if(NOT UCX_ROOT AND Python_Interpreter_FOUND)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import libucx; print(libucx.__path__[0])"
    OUTPUT_VARIABLE UCX_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()

find_path(KVFERRY_UCX_INCLUDE_DIR ucp/api/ucp.h HINTS "${UCX_ROOT}/include" NO_CACHE)
if(NOT KVFERRY_UCX_INCLUDE_DIR)
  message(FATAL_ERROR
    "UCX was not found. Run `pip install libucx-cu13`, or set UCX_ROOT to where UCX is installed.")
endif()
