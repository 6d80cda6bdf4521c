include("${CMAKE_CURRENT_LIST_DIR}/kvferry-targets.cmake")
