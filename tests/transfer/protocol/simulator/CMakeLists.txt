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
function(plant_fault rule source right wrong)
  set(path "${PROJECT_SOURCE_DIR}/src/${source}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
  file(READ "${path}" text)
  string(REPLACE "${right}" "${wrong}" faulty "${text}")
  if(faulty STREQUAL text)
    message(FATAL_ERROR "${source} no longer has the line that breaks rule ${rule}: ${right}")
  endif()
  file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/draft.cpp" "${faulty}")
  configure_file("${CMAKE_CURRENT_BINARY_DIR}/draft.cpp" fault_${rule}.cpp COPYONLY)
  add_executable(simulator_${rule} "${CMAKE_CURRENT_BINARY_DIR}/fault_${rule}.cpp")
  target_compile_options(simulator_${rule} PRIVATE -O1)
  target_link_libraries(simulator_${rule} PRIVATE kvferry_schedules)
  add_test(NAME Simulator.CatchesAFaultAgainstRule${rule} COMMAND simulator_${rule} 10000)
  set_tests_properties(Simulator.CatchesAFaultAgainstRule${rule} PROPERTIES
    PASS_REGULAR_EXPRESSION "rule ${rule} is broken")
endfunction()

# A receive waits for its source for ever.
plant_fault(2 transfer/protocol/receiver/receiver.cpp
  "state_->stalled_since(flow.last_progress)" "false")
# A receive succeeds without the sender's confirmation.
plant_fault(3 transfer/protocol/receiver/receive_table.cpp
  "flow.stage = ReceiveFlow::Stage::confirming;" "flow.stage = ReceiveFlow::Stage::ended;")
# A receive that fails gives back the regions of its reads too.
plant_fault(4 transfer/protocol/receiver/receive_slots.cpp
  "transfer && slot.stage == ReceiveSlot::Stage::granted"
  "transfer && (slot.stage == ReceiveSlot::Stage::granted ||
                slot.stage == ReceiveSlot::Stage::reading)")
# The sender has no reserve, so grants can take all of the arena.
plant_fault(6 staging/credits.cpp "role == Role::sender ? 1 : 2" "2")
