# find_package(Ferrule) gives the target Ferrule::nccl. Paths are relative, so the prefix can move.
if(NOT TARGET Ferrule::nccl)
  get_filename_component(_ferrule_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." REALPATH)
  add_library(Ferrule::nccl SHARED IMPORTED)
  set_target_properties(Ferrule::nccl PROPERTIES
    IMPORTED_LOCATION "${_ferrule_prefix}/lib/libnccl.so.2"
    IMPORTED_SONAME libnccl.so.2
    INTERFACE_INCLUDE_DIRECTORIES "${_ferrule_prefix}/include")
  unset(_ferrule_prefix)
endif()
