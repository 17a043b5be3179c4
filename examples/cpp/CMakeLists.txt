# cmake -S . -B build -Dcaspar_DIR="$(caspar config --cmake-dir)" && cmake --build build
cmake_minimum_required(VERSION 3.20)
project(caspar_examples CXX)
find_package(caspar REQUIRED)

foreach(example rosenbrock bundle_adjustment mpc)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE caspar::caspar)
endforeach()
