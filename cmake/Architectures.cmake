# Sets CMAKE_CUDA_ARCHITECTURES from the first that there is of: that variable, TORCH_CUDA_ARCH_LIST
# as torch reads it, the visible GPUs, and the common ones. It is empty if all are too old.

execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known)
string(REGEX MATCHALL "[0-9]+" known "${known}")
list(TRANSFORM known REPLACE "([0-9])$" ".\\1")
# The kernels' blocks wait for each other, which needs Volta's memory model.
list(FILTER known EXCLUDE REGEX "^[1-6]\\.")
list(SORT known COMPARE NATURAL)
list(GET known 0 oldest)

# The compute capabilities of the GPUs that CUDA_VISIBLE_DEVICES leaves, by index or by UUID.
function(torchqrnn_visible_cards result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap,uuid --format=csv,noheader
                  OUTPUT_VARIABLE rows RESULT_VARIABLE no_gpu ERROR_QUIET)
  string(REGEX MATCHALL "[^\n]+" rows "${rows}")
  string(REGEX MATCHALL "[^ ,]+" wanted "$ENV{CUDA_VISIBLE_DEVICES}")
  set(cards "")
  set(index 0)
  foreach(row IN LISTS rows)
    set(is_visible FALSE)
    foreach(name IN LISTS wanted)
      # A slice of a card has a UUID of its own.
      if(name STREQUAL index OR row MATCHES ", ${name}" OR name MATCHES "^MIG-")
        set(is_visible TRUE)
      endif()
    endforeach()
    if(NOT no_gpu AND (is_visible OR NOT DEFINED ENV{CUDA_VISIBLE_DEVICES})
       AND row MATCHES "^[0-9]+\\.[0-9]")
      list(APPEND cards ${CMAKE_MATCH_0})
    endif()
    math(EXPR index "${index} + 1")
  endforeach()
  list(REMOVE_DUPLICATES cards)
  list(SORT cards COMPARE NATURAL)
  set(${result} "${cards}" PARENT_SCOPE)
endfunction()

# A parent project's enable_language(CUDA) leaves nvcc's default here, which nobody asked for.
get_property(origin CACHE CMAKE_CUDA_ARCHITECTURES PROPERTY HELPSTRING)
if(NOT CMAKE_CUDA_ARCHITECTURES OR (origin STREQUAL "CUDA architectures"
                                    AND CMAKE_CUDA_ARCHITECTURES STREQUAL "$CACHE{CMAKE_CUDA_ARCHITECTURES}"))
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
endif()
set(architectures "$ENV{TORCH_CUDA_ARCH_LIST}")
if(CMAKE_CUDA_ARCHITECTURES MATCHES "^all")
  set(architectures "${known}+PTX")
elseif(CMAKE_CUDA_ARCHITECTURES)
  set(architectures "${CMAKE_CUDA_ARCHITECTURES}")
  list(TRANSFORM architectures REPLACE "^([0-9]+)([0-9]a?)-real$" "\\1.\\2")
  list(TRANSFORM architectures REPLACE "^([0-9]+)([0-9]a?)(-virtual)?$" "\\1.\\2+PTX")
endif()

if(NOT architectures OR architectures STREQUAL "native")
  torchqrnn_visible_cards(cards)
  if(cards)
    set(architectures "")
    foreach(card IN LISTS cards)
      # A card that this nvcc does not know runs the PTX of the nearest older one.
      set(nearest "")
      foreach(candidate IN LISTS known)
        if(candidate VERSION_LESS_EQUAL card)
          set(nearest ${candidate})
        endif()
      endforeach()
      if(NOT nearest)
        message(NOTICE "torchqrnn: leaving out the GPU of compute capability ${card}, as the "
                       "oldest that it builds for with this nvcc is ${oldest}.")
      elseif(nearest STREQUAL card AND NOT cards MATCHES "(^|;)${card}$")
        list(APPEND architectures ${nearest})
      else()
        list(REMOVE_ITEM architectures ${nearest})
        list(APPEND architectures ${nearest}+PTX)
      endif()
    endforeach()
  elseif(architectures)
    message(FATAL_ERROR "The architecture native was asked for, but nvidia-smi shows no GPU")
  elseif(known MATCHES "12\\.0")
    # Code for 8.0 also runs on 8.6 and 8.9. Jetson's Orin (8.7) and Thor (11.0) need its PTX.
    set(architectures "7.5 8.0+PTX 9.0 10.0 12.0+PTX")
  else()
    set(architectures "7.5 8.0+PTX 9.0+PTX")
  endif()
endif()

foreach(named IN ITEMS "Kepler+Tesla=3.7" "Kepler=3.5" "Maxwell+Tegra=5.3" "Maxwell=5.0 5.2"
        "Pascal=6.0 6.1" "Volta+Tegra=7.2" "Volta=7.0+PTX" "Turing=7.5+PTX" "Ampere+Tegra=8.7"
        "Ampere=8.0 8.6+PTX" "Ada=8.9+PTX" "Hopper=9.0+PTX" "Blackwell+Tegra=11.0"
        "Blackwell=10.0 10.3 12.0 12.1+PTX")
  string(REGEX MATCH "(.*)=(.*)" _ "${named}")
  string(REPLACE "${CMAKE_MATCH_1}" "${CMAKE_MATCH_2}" architectures "${architectures}")
endforeach()
string(REGEX MATCHALL "[^ ;,\r\n]+" architectures "${architectures}")
list(REMOVE_DUPLICATES architectures)
set(CMAKE_CUDA_ARCHITECTURES "")
foreach(architecture IN ITEMS ${architectures})
  if(NOT architecture MATCHES "^([0-9]+)\\.([0-9]a?)(\\+PTX)?$")
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST takes native, or entries like 9.0, 8.6+PTX or Hopper, "
                        "got '${architecture}'")
  elseif(architecture VERSION_LESS oldest)
    # Container images often set a list that includes such cards.
    message(NOTICE "torchqrnn: leaving out the architecture ${architecture}, as the oldest that it "
                   "builds for with this nvcc is ${oldest}.")
    list(REMOVE_ITEM architectures ${architecture})
  elseif(CMAKE_MATCH_3)
    list(APPEND CMAKE_CUDA_ARCHITECTURES "${CMAKE_MATCH_1}${CMAKE_MATCH_2}")
  else()
    list(APPEND CMAKE_CUDA_ARCHITECTURES "${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real")
  endif()
endforeach()
list(JOIN architectures " " TORCHQRNN_CUDA_ARCHITECTURES)
