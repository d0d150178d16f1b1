# libragtile.so, its headers, and the files that find_package(ragtile) reads.
add_library(ragtile SHARED $<TARGET_OBJECTS:ragtile_core>)
add_library(ragtile::ragtile ALIAS ragtile)
target_link_libraries(ragtile PRIVATE ragtile_core)
# Keeps the static CUDA runtime from meeting the application's own.
target_link_options(ragtile PRIVATE LINKER:--exclude-libs,ALL)
# A kernel that the dispatch names but no file instantiates must fail the build, not the first call.
target_link_options(ragtile PRIVATE LINKER:--no-undefined)
target_include_directories(ragtile INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(ragtile INTERFACE cxx_std_20)  # for ragtile.hpp
# Structs may grow in each release, so a program loads only the one that it was built for.
set_target_properties(ragtile PROPERTIES VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

include(CMakePackageConfigHelpers)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
set(config_directory ${CMAKE_INSTALL_LIBDIR}/cmake/ragtile)
write_basic_package_version_file(ragtile-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS ragtile EXPORT ragtile)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT ragtile NAMESPACE ragtile:: FILE ragtile-config.cmake DESTINATION ${config_directory})
install(FILES ${PROJECT_BINARY_DIR}/ragtile-config-version.cmake DESTINATION ${config_directory})
