cmake_minimum_required(VERSION 3.21)
project(tenantry_blazingmq CXX)

set(BLAZINGMQ_PREFIX "$ENV{BLAZINGMQ_PREFIX}" CACHE PATH "Where BlazingMQ, its plugin headers and BDE are installed")
set(TENANTRY_DIR "${PROJECT_SOURCE_DIR}/../dist" CACHE PATH "The folder with tenantry.h and libtenantry.a")

if(NOT EXISTS "${BLAZINGMQ_PREFIX}/include/mqbplug_authenticator.h")
  message(FATAL_ERROR "BLAZINGMQ_PREFIX ('${BLAZINGMQ_PREFIX}') has no include/mqbplug_authenticator.h. "
                      "Install BlazingMQ's component bmqbrkr_plugins there.")
endif()

# BDE refuses to mix C++ standards. Its library names the one that it was built with.
if(NOT CMAKE_CXX_STANDARD)
  find_library(BSL_LIBRARY bsl PATHS "${BLAZINGMQ_PREFIX}/lib64" "${BLAZINGMQ_PREFIX}/lib" NO_DEFAULT_PATH NO_CACHE)
  if(BSL_LIBRARY)
    file(STRINGS "${BSL_LIBRARY}" marker REGEX "bsls_libraryfeatures_CPP[0-9]+_ABI" LIMIT_COUNT 1)
  endif()
  if(NOT marker MATCHES "CPP([0-9]+)_ABI")
    message(FATAL_ERROR "Set CMAKE_CXX_STANDARD to the standard that the broker was built with.")
  endif()
  set(CMAKE_CXX_STANDARD ${CMAKE_MATCH_1})
endif()
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Threads REQUIRED)
add_library(tenantry INTERFACE)
target_include_directories(tenantry INTERFACE "${TENANTRY_DIR}")
target_include_directories(tenantry SYSTEM INTERFACE "${BLAZINGMQ_PREFIX}/include")
target_compile_options(tenantry INTERFACE -Wall -Wextra)
target_link_libraries(tenantry INTERFACE "${TENANTRY_DIR}/libtenantry.a" Threads::Threads ${CMAKE_DL_LIBS} m)

# The broker exports BlazingMQ and BDE, so the plugin links neither.
add_library(tenantry_blazingmq MODULE src/authenticator.cpp src/library.cpp)
target_link_libraries(tenantry_blazingmq PRIVATE tenantry)
if(EXISTS "${BLAZINGMQ_PREFIX}/include/mqbplug_authorizer.h")
  target_sources(tenantry_blazingmq PRIVATE src/authorizer.cpp)
  target_compile_definitions(tenantry_blazingmq PRIVATE TENANTRY_AUTHORIZER)
endif()
# nodelete: the broker unloads plugins before it destroys their authorizer, and a node's thread ends after the node.
target_link_options(tenantry_blazingmq PRIVATE
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/exports.map" "LINKER:-z,nodelete" "LINKER:--gc-sections")

# The example needs BlazingMQ's client library too, so it is built only when asked for by name.
add_executable(signed_queue EXCLUDE_FROM_ALL examples/signed_queue.cpp)
target_link_directories(signed_queue PRIVATE "${BLAZINGMQ_PREFIX}/lib64" "${BLAZINGMQ_PREFIX}/lib")
target_link_libraries(signed_queue PRIVATE bmq ntc nts bal bdl bsl inteldfp pcre2 bbryu z rt tenantry)
