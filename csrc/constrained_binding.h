// The Python binding of `predict_constrained`. It is a header, so that pybind11 is compiled once.
#pragma once

#include <stdexcept>

#include "constrained.h"
#include "torch_objects.h"

namespace lown {

// `torch` must outlive the module.
inline void define_constrained(py::module_& module, const Torch& torch) {
  // Python has checked these arguments, and made all but the logits contiguous and of one dtype.
  module.def("predict_constrained", [&torch](
      py::handle logits, py::handle response, py::handle automata, int64_t mask_id,
      py::handle cells, py::handle max_tokens, py::handle start, py::handle banned,
      const py::list& noise, py::handle tokens, py::handle scores, py::handle states,
      const std::string& instruction_set) {
    const auto point = [&](auto*& pointer, const py::handle& tensor) {
      pointer = static_cast<std::decay_t<decltype(pointer)>>(torch.address(tensor));
      if (pointer == nullptr) throw std::invalid_argument("the C++ backend got a tensor with no memory");
    };
    const auto size = [](const py::handle& tensor, int axis) {
      return tensor.attr("size")(axis).cast<int64_t>();
    };

    ConstrainedArgs args{};
    point(args.logits.data, logits);
    args.logits = torch.inspect(logits).value().matrix();
    args.rows = size(logits, 0);
    args.vocab = size(logits, 1);
    point(args.cells, cells);
    if (!banned.is_none() && py::len(banned) > 0) {
      const int64_t* ids;
      point(ids, banned);
      args.banned.assign(ids, ids + py::len(banned));
    }
    if (!noise.empty()) {
      point(args.temperature, noise[0]);
      point(args.seed, noise[1]);
      point(args.offset, noise[2]);
    }

    point(args.response, response);
    point(args.max_tokens, max_tokens);
    point(args.start, start);
    args.batch = size(response, 0);
    args.length = size(response, 1);
    args.mask_id = mask_id;

    point(args.indices, automata.attr("indices"));
    point(args.edge_offsets, automata.attr("edge_offsets"));
    point(args.token_classes, automata.attr("token_classes"));
    point(args.distances, automata.attr("distances"));
    point(args.edges, automata.attr("edges"));
    args.count = size(automata.attr("distances"), 0);
    args.width = size(automata.attr("distances"), 1);
    args.num_edges = size(automata.attr("edges"), 1);

    point(args.tokens, tokens);
    point(args.scores, scores);
    point(args.states, states);
    const int threads = torch.threads();
    py::gil_scoped_release unlocked;
    predict_constrained(std::move(args), instruction_set, threads);
  });
}

}  // namespace lown
