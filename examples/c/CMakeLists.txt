# cmake -B build -D CMAKE_PREFIX_PATH=/where/ferrule/is && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(ferrule_examples C)

find_package(Ferrule 0.1 REQUIRED)
add_executable(one_process one_process.c)
target_link_libraries(one_process PRIVATE Ferrule::nccl)

find_package(MPI COMPONENTS C)
if(MPI_FOUND)
  add_executable(with_mpi with_mpi.c)
  target_link_libraries(with_mpi PRIVATE Ferrule::nccl MPI::MPI_C)
endif()
