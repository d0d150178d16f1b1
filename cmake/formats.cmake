# Makes the header formats/pairs.hpp from the table of formats, and sets `format_pairs` to its rows,
# each as "rows,weights".
macro(multiplies rows weights)
  list(APPEND format_pairs "${rows},${weights}")
  list(APPEND weight_formats ${weights})
endmacro()
include(${PROJECT_SOURCE_DIR}/src/formats/table.cmake)

block()
  list(REMOVE_DUPLICATES weight_formats)
  list(TRANSFORM weight_formats TOLOWER OUTPUT_VARIABLE includes)
  list(TRANSFORM includes REPLACE "_g[0-9]+$" "")  # group sizes share a header
  list(REMOVE_DUPLICATES includes)
  list(TRANSFORM includes REPLACE "(.+)" "#include \"formats/\\1.hpp\"\n")
  list(JOIN includes "" includes)
  list(REMOVE_ITEM weight_formats Plain)  # it is multiplied, but neither made nor decoded
  list(JOIN weight_formats ", " weight_formats)
  list(TRANSFORM format_pairs REPLACE "(.+)" "Pair<\\1>" OUTPUT_VARIABLE pairs)
  list(JOIN pairs ", " pairs)
  configure_file(${PROJECT_SOURCE_DIR}/src/formats/pairs.hpp.in generated/formats/pairs.hpp @ONLY)
endblock()
