# These need the packages of requirements/test.txt, which ./dev test installs.
find_package(Python3 3.10 COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  message(WARNING "No Python 3.10 or later, so the Python tests are left out")
  return()
endif()

# Registers test_NAME.py. Further arguments are labels.
function(add_python_test name)
  add_test(NAME python.${name}
    COMMAND Python3::Interpreter -m pytest -q -p no:cacheprovider tests/python/test_${name}.py
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set(labels python ${ARGN})
  set_tests_properties(python.${name} PROPERTIES
    ENVIRONMENT "OPWIRE_SERVER=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/opwire-server;PYTHONPATH=${PROJECT_SOURCE_DIR}/client/python/src"
    LABELS "${labels}"
    SKIP_RETURN_CODE 5 # pytest's status when a whole file is skipped.
    TIMEOUT 300)
endfunction()

add_python_test(client)
add_python_test(imports)
add_python_test(graphs)
add_python_test(faults)
add_python_test(async)
add_python_test(many_clients)
add_python_test(scenarios)
add_python_test(replicas)
add_python_test(command)
add_python_test(demo)
add_python_test(docs)
add_python_test(readme)
add_python_test(proxy)
add_python_test(prometheus)
add_python_test(deploy)
add_python_test(deploy_monitoring)
add_python_test(paddle paddle)
add_python_test(ops_examples)
add_python_test(ops_torch torch)
add_python_test(ops_paddle paddle)
add_python_test(torch_ops torch)
add_python_test(torch_module torch)
add_python_test(torch_capture torch)
add_python_test(torch_optim torch)
add_python_test(torch_models torch)
add_python_test(gpu_plans gpu-plans)
add_python_test(access)
add_python_test(overload)
add_python_test(drain)
add_python_test(telemetry)
add_python_test(torch_rollout torch)
