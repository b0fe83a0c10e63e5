// The warm path of `hgemm.matmul` without Python. Python works out each new arrangement of tensors and hands it over
// with `add`. From then on `run` recognises the arrangement, allocates the output and launches.
//
// Everything here runs under the interpreter's lock, so threads can share one route.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/autograd/python_variable.h>

#include <array>
#include <map>
#include <tuple>
#include <vector>

namespace {

namespace py = pybind11;
using Word = uintptr_t;

constexpr int kMaxRank = 4;
constexpr Word kAlignment = 16;

// Sizes, strides, types and devices, and every switch by which PyTorch might treat the product specially.
using Key = std::array<int64_t, 2 * (2 * kMaxRank + 4) + 3>;

// The addresses point into a `BoundCall`, which `owner` keeps alive. With no launches, the product is PyTorch's.
struct Route {
  py::object owner;
  std::vector<int64_t> shape;
  int64_t workspace_bytes;
  std::vector<std::tuple<Word, Word, Word, Word>> launches;  // config, its stream field, function, arguments
  std::vector<std::tuple<int, Word, Word, Word>> places;     // buffer, offset, argument, tensor map or 0
};

struct State {
  int (*launch)(Word, Word, Word, Word);
  int (*replace_address)(Word, Word);
  py::object current_stream;
  std::map<Key, Route> routes;
};

State& state() {
  static State* kept = new State;  // Never destroyed, as it would outlive the interpreter.
  return *kept;
}

bool make_key(PyObject* a, PyObject* b, bool transposed, Key& key) {
  if (!THPVariable_CheckExact(a) || !THPVariable_CheckExact(b) || at::impl::torch_function_mode_enabled()) return false;
  key.fill(0);
  int64_t* next = key.data();
  for (const at::Tensor* tensor : {&THPVariable_Unpack(a), &THPVariable_Unpack(b)}) {
    if (tensor->is_nested() || tensor->layout() != at::kStrided || tensor->dim() > kMaxRank) return false;
    if ((tensor->requires_grad() && c10::GradMode::is_enabled()) || tensor->_fw_grad(0).defined()) return false;
    std::copy_n(tensor->sizes().data(), tensor->dim(), next);
    std::copy_n(tensor->strides().data(), tensor->dim(), next + kMaxRank);
    next += 2 * kMaxRank;
    *next++ = tensor->dim(), *next++ = int64_t(tensor->scalar_type());
    *next++ = tensor->get_device(), *next++ = tensor->key_set().raw_repr();
  }
  const auto switches = c10::impl::tls_local_dispatch_key_set();
  *next++ = switches.included_.raw_repr(), *next++ = switches.excluded_.raw_repr(), *next = transposed;
  return true;
}

// (a, b, transposed) -> the product, False if it is PyTorch's to do, or None if Python must decide.
PyObject* run(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  Key key;
  if (count != 3 || !make_key(arguments[0], arguments[1], arguments[2] == Py_True, key)) Py_RETURN_NONE;
  const auto found = state().routes.find(key);
  if (found == state().routes.end()) Py_RETURN_NONE;
  const Route& route = found->second;
  if (route.launches.empty()) Py_RETURN_FALSE;
  const at::Tensor &a = THPVariable_Unpack(arguments[0]), &b = THPVariable_Unpack(arguments[1]);
  const Word a_at = Word(a.const_data_ptr()), b_at = Word(b.const_data_ptr());
  if ((a_at | b_at) % kAlignment) Py_RETURN_NONE;
  if (a.is_cuda() && c10::impl::getDeviceGuardImpl(at::kCUDA)->getDevice() != a.device()) Py_RETURN_NONE;

  const Word stream = state().current_stream(a.get_device()).cast<Word>();
  at::Tensor c = at::empty(route.shape, a.options()), workspace;
  if (route.workspace_bytes) workspace = at::empty({route.workspace_bytes}, a.options().dtype(at::kByte));
  const Word buffers[] = {a_at, b_at, Word(c.data_ptr()), workspace.defined() ? Word(workspace.data_ptr()) : 0};
  // On any error Python tries again, and either mends it, as for a thread with no context yet, or explains it.
  for (const auto& [buffer, offset, argument, tensor_map] : route.places) {
    const Word address = buffers[buffer] + offset;
    Word& bound = *reinterpret_cast<Word*>(argument);
    if (tensor_map && bound != address && state().replace_address(tensor_map, address)) Py_RETURN_NONE;
    bound = address;
  }
  for (const auto& [config, its_stream, function, values] : route.launches) {
    *reinterpret_cast<Word*>(its_stream) = stream;
    if (state().launch(config, function, values, 0)) Py_RETURN_NONE;
  }
  return THPVariable_Wrap(std::move(c));
  END_HANDLE_TH_ERRORS
}

// A C function of integers and pointers that writes to a new tensor. Benchmarks call the baselines through this, so
// that they pay no more for their binding than `run` does.
struct LibraryCall {
  Word function;
  std::array<Word, 20> words;
  std::vector<int> output_slots;
  std::vector<int64_t> shape;
  at::TensorOptions options;

  PyObject* operator()() {
    at::Tensor c = at::empty(shape, options);
    for (int slot : output_slots) words[slot] = Word(c.data_ptr());
    const int status = std::apply(
        [&](auto... each) { return reinterpret_cast<int (*)(decltype(each)...)>(function)(each...); }, words);
    TORCH_CHECK(status == 0, "the library call failed with status ", status);
    return THPVariable_Wrap(std::move(c));
  }
};

PyObject* call_library(PyObject* capsule, PyObject*) {
  HANDLE_TH_ERRORS
  return (*static_cast<LibraryCall*>(PyCapsule_GetPointer(capsule, nullptr)))();
  END_HANDLE_TH_ERRORS
}

// pybind11's own dispatch costs a good part of a microsecond, so the two timed entry points do without it.
PyMethodDef kRun = {"run", reinterpret_cast<PyCFunction>(run), METH_FASTCALL, nullptr};
PyMethodDef kCallLibrary = {"call", call_library, METH_NOARGS, nullptr};

}  // namespace

PYBIND11_MODULE(hgemm_native, module) {
  module.attr("run") = py::reinterpret_steal<py::object>(PyCFunction_New(&kRun, nullptr));
  module.def("connect", [](Word launch, Word replace_address, py::object current_stream) {
    state().launch = reinterpret_cast<decltype(State::launch)>(launch);
    state().replace_address = reinterpret_cast<decltype(State::replace_address)>(replace_address);
    state().current_stream = current_stream;
  });
  module.def("add", [](py::handle a, py::handle b, bool transposed, py::object owner, decltype(Route::shape) shape,
                       int64_t workspace_bytes, decltype(Route::launches) launches, decltype(Route::places) places) {
    Key key;
    if (make_key(a.ptr(), b.ptr(), transposed, key)) {
      state().routes.try_emplace(key, Route{owner, shape, workspace_bytes, launches, places});
    }
  });
  module.def("lacks", [](py::handle a, py::handle b, bool transposed) {
    Key key;
    return make_key(a.ptr(), b.ptr(), transposed, key) && !state().routes.count(key);
  });
  module.def("count", [] { return state().routes.size(); });
  module.def("clear", [] { state().routes.clear(); });
  module.def("library_call", [](Word function, std::vector<int64_t> words, std::vector<int> output_slots,
                                py::handle like, std::vector<int64_t> shape) {
    auto* call = new LibraryCall{function, {}, output_slots, shape, THPVariable_Unpack(like.ptr()).options()};
    const py::capsule kept(call, [](void* pointer) { delete static_cast<LibraryCall*>(pointer); });
    for (size_t i = 0; i < words.size(); ++i) call->words.at(i) = words[i];
    return py::reinterpret_steal<py::object>(PyCFunction_New(&kCallLibrary, kept.ptr()));
  });
}
