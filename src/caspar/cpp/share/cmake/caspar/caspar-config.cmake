include(CMakeFindDependencyMacro)
find_dependency(Threads)

if(NOT TARGET caspar::caspar)
  get_filename_component(_caspar_include "${CMAKE_CURRENT_LIST_DIR}/../../../include" ABSOLUTE)
  add_library(caspar::caspar INTERFACE IMPORTED)
  set_target_properties(caspar::caspar PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${_caspar_include}"
    INTERFACE_COMPILE_FEATURES cxx_std_17
    INTERFACE_LINK_LIBRARIES "Threads::Threads;${CMAKE_DL_LIBS}")
  unset(_caspar_include)
endif()
