find_package(GTest REQUIRED)

add_executable(ragtile_tests
  backend_test.cpp
  cpu_gemm_test.cpp
  cpu_search_test.cpp
  dense_test.cpp
  divider_test.cpp
  errors_test.cpp
  expert_cache_test.cpp
  layer_backward_test.cpp
  layer_test.cpp
  schedule_test.cpp
  serving_test.cpp
  streaming_test.cpp
  training_test.cpp)
target_link_libraries(ragtile_tests PRIVATE ragtile_core GTest::gtest_main GTest::gmock)
if(RAGTILE_HAS_CUDA)
  # These need the toolkit's headers.
  target_sources(ragtile_tests PRIVATE device_numbers_test.cu numbers_test.cpp runtime_test.cpp)

  add_library(old_driver SHARED old_driver.cpp)
  set_target_properties(old_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY old_driver)
  add_dependencies(ragtile_tests old_driver)
  target_compile_definitions(ragtile_tests PRIVATE RAGTILE_OLD_DRIVER="$<TARGET_FILE:old_driver>")
endif()
add_test(NAME ragtile_tests COMMAND ragtile_tests)
