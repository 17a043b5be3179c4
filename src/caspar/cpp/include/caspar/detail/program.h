// One artefact at work: values go in, it runs to its end, and the point and the outcome come out.
#pragma once
#include "../config.h"
#include "cpu.h"
#include "cuda.h"
#include "model.h"

namespace caspar::detail {

// The first of a program's variables, and the reasons for stopping that the host looks at: see execution/progress.py.
enum Outcome { kReason, kIterations, kCost, kInitialCost, kOptimality, kViolation, kGradient, kOutcomes };
enum Reason { kMaxIterations = 3, kTimeLimit = 4, kStalled = 6, kNotFinite = 7 };
enum Limit { kMaxIter, kTol, kTolGrad, kSeconds, kLimits };

// What a run leaves. The point has any unknowns that the method has added, and the memory its multipliers.
struct State {
  ArtefactPtr artefact;
  std::vector<double> point, memory;
  double outcome[kOutcomes] = {}, limits[kLimits] = {};
  bool lacks_successor = false;

  int reason() const { return static_cast<int>(outcome[kReason]); }
  const double *Variable(std::size_t k) const { return point.data() + artefact->Rows<Wide>("variables").first[k]; }
};

class Program {
 public:
  Program(ArtefactPtr artefact, const Values &values, void *stream)
      : artefact_(std::move(artefact)),
        point_(artefact_->Rows<Run>("point")),
        memory_(artefact_->Rows<Run>("memory")),
        loaded_(values.inputs) {
    if (artefact_->Has("gpu")) device_ = std::make_unique<Cuda>(*artefact_, stream);
    else device_ = std::make_unique<Cpu>(*artefact_);
    const char *next = artefact_->Text("image").data();
    for (const auto &[place, bytes] : artefact_->Rows<Piece>("pieces")) device_->Write(place, next, bytes), next += bytes;
    for (std::size_t k = 0; k < loaded_.size(); ++k) Load(k, *loaded_[k]);
  }

  const ArtefactPtr &artefact() const { return artefact_; }

  // Whether the inputs that are built in still have their values.
  bool Suits(const Values &values) const {
    for (Wide input : artefact_->Rows<Wide>("built_in")) {
      const Array &now = *values.inputs[static_cast<std::size_t>(input)], &then = *loaded_[static_cast<std::size_t>(input)];
      if (&now != &then && now.values() != then.values()) return false;
    }
    return true;
  }

  // A state to start from, with nothing in its memory.
  State Fresh(const Limits &limits) const {
    State state{artefact_, std::vector<double>(Length(point_)), std::vector<double>(Length(memory_))};
    if (!state.memory.empty()) std::memset(state.memory.data(), 0xff, state.memory.size() * sizeof(double));  // NaN
    const Table<double> first = artefact_->Rows<double>("state");
    const Table<Wide> slots = artefact_->Rows<Wide>("limit_slots");
    const std::optional<double> given[kLimits] = {limits.max_iter, limits.tol, limits.tol_grad, limits.time_limit};
    for (int k = 0; k < kLimits; ++k) state.limits[k] = given[k].value_or(first[slots[k]]);
    return state;
  }

  // It counts on from the state's iterations, and has spent so many seconds of its limit.
  void Solve(const Values &values, State &state, double spent) {
    for (std::size_t k = 0; k < loaded_.size(); ++k)
      if (values.inputs[k] != loaded_[k]) Load(k, *values.inputs[k]), loaded_[k] = values.inputs[k];
    const Table<double> first = artefact_->Rows<double>("state");
    const Table<Wide> slots = artefact_->Rows<Wide>("limit_slots");
    const Wide place = artefact_->Number("state_place");
    scratch_.assign(first.begin(), first.end());
    for (int k = 0; k < kLimits; ++k) scratch_.data()[slots[k]] = state.limits[k] - (k == kSeconds ? spent : 0);
    scratch_[kIterations] = state.outcome[kIterations];
    device_->Write(place, scratch_.data(), Bytes(first.count));
    Put(point_, state.point.data()), Put(memory_, state.memory.data());
    do {  // it returns with no reason where it has left a saddle
      device_->Launch();
      device_->Read(place, state.outcome, sizeof state.outcome);
    } while (!state.reason());
    Get(point_, state.point.data()), Get(memory_, state.memory.data());
  }

 private:
  static constexpr Wide kGathered = 1 << 15;

  template <class T>
  static Wide Bytes(T doubles) { return 8 * static_cast<Wide>(doubles); }

  static std::size_t Length(Table<Run> runs) {
    return runs.count ? static_cast<std::size_t>(runs.end()[-1].entry + runs.end()[-1].count) : 0;
  }

  void Load(std::size_t input, const Array &value) {
    const Wide *first = artefact_->Rows<Wide>("first_runs").begin() + input;
    Put({artefact_->Rows<Run>("input_runs").begin() + first[0], static_cast<std::size_t>(first[1] - first[0])}, value.data());
  }

  void Put(Table<Run> runs, const double *from) {
    for (const Run &run : runs) {
      if (run.listed < 0 && run.count) device_->Write(run.place, from + run.entry, Bytes(run.count));
      for (Wide done = 0; run.listed >= 0 && done < run.count; done += kGathered) {
        const std::int32_t *entry = artefact_->Rows<std::int32_t>("entries").begin() + run.listed + done;
        scratch_.resize(static_cast<std::size_t>(std::min(kGathered, run.count - done)));
        for (double *to = scratch_.data(), *end = to + scratch_.size(); to != end;) *to++ = from[*entry++];
        device_->Write(run.place + Bytes(done), scratch_.data(), Bytes(scratch_.size()));
      }
    }
  }

  void Get(Table<Run> runs, double *to) {
    for (const Run &run : runs)
      if (run.count) device_->Read(run.place, to + run.entry, Bytes(run.count));
  }

  const ArtefactPtr artefact_;
  const Table<Run> point_, memory_;
  std::vector<ArrayPtr> loaded_;
  std::unique_ptr<Device> device_;
  std::vector<double> scratch_;
};

}  // namespace caspar::detail
