find_package(GTest REQUIRED)

add_executable(ragtile_tests
  backend_test.cpp
  divider_test.cpp
  errors_test.cpp
  layer_test.cpp
  schedule_test.cpp
  training_test.cpp)
target_link_libraries(ragtile_tests PRIVATE ragtile_core GTest::gtest_main GTest::gmock)
if(RAGTILE_HAS_CUDA)
  # These need the toolkit's headers.
  target_sources(ragtile_tests PRIVATE device_numbers_test.cu numbers_test.cpp runtime_test.cpp)
endif()
add_test(NAME ragtile_tests COMMAND ragtile_tests)
