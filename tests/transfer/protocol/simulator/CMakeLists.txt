add_library(kvferry_schedules OBJECT main.cpp schedule.cpp)
kvferry_warnings(kvferry_schedules)
target_link_libraries(kvferry_schedules PUBLIC kvferry_ranks)

add_executable(simulator)
target_link_libraries(simulator PRIVATE kvferry_schedules)
if(KVFERRY_SANITIZE)
  add_test(NAME Simulator.KeepsTheRules COMMAND simulator 1000 10000)
  return()
endif()
add_test(NAME Simulator.KeepsTheRules COMMAND simulator 10000)

# Builds the simulator with one line of a source file changed, and expects it to name the rule.
# src/CMakeLists.txt must keep each such file out of the unity build.
function(plant_fault name rule source right wrong)
  set(path "${PROJECT_SOURCE_DIR}/src/${source}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
  file(READ "${path}" text)
  string(REPLACE "${right}" "${wrong}" faulty "${text}")
  if(faulty STREQUAL text)
    message(FATAL_ERROR "${source} no longer has the line that breaks rule ${rule}: ${right}")
  endif()
  file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/draft.cpp" "${faulty}")
  configure_file("${CMAKE_CURRENT_BINARY_DIR}/draft.cpp" fault_${name}.cpp COPYONLY)
  add_executable(simulator_${name} "${CMAKE_CURRENT_BINARY_DIR}/fault_${name}.cpp")
  target_compile_options(simulator_${name} PRIVATE -O1)
  target_link_libraries(simulator_${name} PRIVATE kvferry_schedules)
  add_test(NAME Simulator.Catches${name} COMMAND simulator_${name} 10000)
  set_tests_properties(Simulator.Catches${name} PROPERTIES
    PASS_REGULAR_EXPRESSION "rule ${rule} is broken")
endfunction()

# A receive waits for its source for ever.
plant_fault(AnEndlessWait 2 transfer/protocol/receiver/receiver.cpp
  "state_->now - flow.last_progress < limit" "limit > Duration{}")
# A receive succeeds without the sender's confirmation.
plant_fault(AMissingConfirm 3 transfer/protocol/receiver/receive_table.cpp
  "flow.stage = ReceiveFlow::Stage::confirming;" "flow.stage = ReceiveFlow::Stage::ended;")
# Done is sent while chunks in the sender's arena are still being scattered.
plant_fault(AnEarlyDone 3 transfer/protocol/receiver/chunk_receiver.cpp
  "if (!flow.done_follows_scatters())" "if (!flow.checksum)")
# A receive that fails gives back the regions of its reads too.
plant_fault(AnEarlyReuse 4 transfer/protocol/receiver/receive_slots.cpp
  "transfer && slot.stage == ReceiveSlot::Stage::granted"
  "transfer && (slot.stage == ReceiveSlot::Stage::granted ||
                slot.stage == ReceiveSlot::Stage::reading)")
# The sender has no reserve, so grants can take all of the arena.
plant_fault(AMissingReserve 6 staging/credits.cpp "role == Role::sender ? 1 : 2" "2")
