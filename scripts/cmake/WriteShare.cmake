# Asks the built dtrain for its completion scripts, and for the help that its manual page holds.

file(MAKE_DIRECTORY ${OUTPUT})
foreach(shell bash zsh)
  execute_process(COMMAND ${DTRAIN} launch --print-completion ${shell} OUTPUT_FILE ${OUTPUT}/dtrain.${shell}
                  COMMAND_ERROR_IS_FATAL ANY)
endforeach()

execute_process(COMMAND ${DTRAIN} --help OUTPUT_VARIABLE overview COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "\n  [a-z]+ " commands "${overview}")
list(TRANSFORM commands STRIP)

set(COMMANDS "")
foreach(command IN LISTS commands)
  execute_process(COMMAND ${DTRAIN} ${command} --help OUTPUT_VARIABLE help COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE "\\" "\\e" help "${help}")
  string(REPLACE "-" "\\-" help "${help}")
  string(APPEND COMMANDS ".SS dtrain ${command}\n.nf\n${help}.fi\n")
endforeach()
configure_file(${TEMPLATE} ${OUTPUT}/dtrain.1 @ONLY)
