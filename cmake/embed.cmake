# Joins the files in INPUTS into OUTPUT as one C++ raw string literal.
set(text "")
foreach(input IN LISTS INPUTS)
  file(READ "${input}" part)
  set(comment "//")
  if(input MATCHES "\\.py$")
    set(comment "#")
  endif()
  # The empty section keeps a file's opening comment out of the previous file's last section.
  string(APPEND text "${comment}:\n${part}")
endforeach()
file(WRITE "${OUTPUT}" "R\"ferrite(${text})ferrite\"\n")
