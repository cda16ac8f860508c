// libnccl's part. A message is a file in the folder STAND_IN_FOLDER, which its receiver deletes.
//
// A dead peer is waited for in silence, as over shared memory. With STAND_IN_NOTICES_DEATHS it is an error, as over a
// network. What an aborted operation was to receive is filled with ones, which as a float is NaN.
#include <nccl.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <memory>
#include <random>
#include <string>

#include "stream.h"

using std::string, std::to_string, std::vector;

struct ncclComm {
  string name;
  int rank, size, splits = 0;
  vector<string> pids;
  std::atomic<bool> is_aborted = false, has_lost_peer = false;

  // Returns the message's file. Collectives and sends are on channels of their own.
  string post(const string& channel, int peer, const string& data) {
    string file = next_file(channel, rank, peer);
    std::ofstream(file + ".new") << data;
    rename((file + ".new").c_str(), file.c_str());
    return file;
  }

  string take(const string& channel, int peer, size_t size) {
    string file = next_file(channel, peer, rank);
    if (!wait_for(file, true, peer)) return string(size, '\xff');
    std::ifstream reader(file);
    string data(std::istreambuf_iterator<char>(reader), {});
    unlink(file.c_str());
    return data.resize(size), data;
  }

  bool wait_for(const string& file, bool is_there, int peer) {
    for (int pause = 100; !is_aborted && !access(file.c_str(), F_OK) != is_there; pause = std::min(2 * pause, 10000)) {
      if (getenv("STAND_IN_NOTICES_DEATHS") && !pids.empty() && kill(std::stoi(pids[peer]), 0)) has_lost_peer = true;
      usleep(pause);
    }
    return !is_aborted;
  }

  // Every rank's data. Operations that differ never meet.
  vector<string> gather(const string& operation, const string& own) {
    vector<string> all;
    for (int peer = 0; peer < size; peer++) post(operation, peer, own);
    for (int peer = 0; peer < size; peer++) all.push_back(take(operation, peer, own.size()));
    return all;
  }

 private:
  string next_file(const string& channel, int from, int to) {
    string stem = name + "-" + channel + "-" + to_string(from) + "-" + to_string(to);
    std::lock_guard lock(mutex_);
    if (!getenv("STAND_IN_FOLDER")) throw std::runtime_error("the stand-in needs an empty folder in STAND_IN_FOLDER");
    // To itself, a rank both posts and takes.
    return getenv("STAND_IN_FOLDER") + ("/" + stem + "-") + to_string(from == to ? counts_[stem]++ / 2 : counts_[stem]++);
  }

  std::mutex mutex_;
  std::map<string, long> counts_;
};

namespace {

// A group's sends are all posted first, and are waited for last, so their order does not matter.
struct Group {
  int depth = 0;
  cudaStream_t stream;
  vector<Task> phases[3];
};
thread_local Group group;

ncclResult_t enqueue(cudaStream_t stream, int phase, Task task) {
  ncclGroupStart();
  group.stream = stream;
  group.phases[phase].push_back(task);
  return ncclGroupEnd();
}

size_t bytes(size_t count, ncclDataType_t type) {
  bool is_long = type == ncclInt64 || type == ncclUint64 || type == ncclFloat64;
  bool is_word = type == ncclInt32 || type == ncclUint32 || type == ncclFloat32;
  return count * (is_long ? 8 : is_word ? 4 : type == ncclFloat16 || type == ncclBfloat16 ? 2 : 1);
}

// `result` turns all ranks' inputs into this rank's output.
template <class Result>
ncclResult_t collective(const char* name, const void* input, size_t size, void* output, ncclComm_t comm,
                        cudaStream_t stream, Result result) {
  return enqueue(stream, 1, [=] {
    string data = result(comm->gather(name, string((const char*)input, size)));
    data.copy((char*)output, data.size());
  });
}

// Whatever the operator, floats are summed. Other types give the first rank's values.
string reduced(const vector<string>& all, ncclDataType_t type) {
  string total = all[0];
  for (size_t rank = 1; type == ncclFloat32 && rank < all.size(); rank++)
    for (size_t index = 0; index < total.size() / 4; index++) ((float*)total.data())[index] += ((float*)all[rank].data())[index];
  return total;
}

string joined(const vector<string>& all, size_t start, size_t size) {
  string whole;
  for (const string& each : all) whole += each.substr(start, size);
  return whole;
}

ncclResult_t connect(ncclComm_t* made, const string& name, int size, int rank) {
  auto comm = new ncclComm;
  comm->name = name, comm->size = size, comm->rank = rank;
  comm->pids = comm->gather("connect", to_string(getpid()).append(10, ' ').substr(0, 10));
  return *made = comm, ncclSuccess;
}

}  // namespace

extern "C" {

// Communicators

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%x%x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank) { return connect(made, id.internal, size, rank); }

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return connect(made, id.internal, size, rank);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* made, int size, int rank, int, ncclUniqueId* ids, ncclConfig_t*) {
  return connect(made, ids->internal, size, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* made, ncclConfig_t*) {
  int own[] = {color, key}, size = 0, rank = 0;
  for (const string& each : parent->gather("split", string((char*)own, sizeof own)))
    if (auto theirs = (const int*)each.data(); theirs[0] == color) size++, rank += theirs[1] < key;
  string name = parent->name + "." + to_string(parent->splits++) + "." + to_string(color);
  if (parent->is_aborted) return ncclInvalidUsage;
  return color == NCCL_SPLIT_NOCOLOR ? (*made = nullptr, ncclSuccess) : connect(made, name, size, rank);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) { return comm && (comm->is_aborted = true), ncclSuccess; }
ncclResult_t ncclCommRevoke(ncclComm_t comm, int) { return ncclCommAbort(comm); }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommCount(ncclComm_t comm, int* size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommRegister(ncclComm_t, void* memory, size_t, void** handle) { return *handle = memory, ncclSuccess; }
ncclResult_t ncclCommDeregister(ncclComm_t, void*) { return ncclSuccess; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  return *error = comm->has_lost_peer ? ncclRemoteError : ncclSuccess, ncclSuccess;
}

// Operations

ncclResult_t ncclGroupStart() { return group.depth++, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (--group.depth) return ncclSuccess;
  for (vector<Task>& phase : group.phases) {
    for (Task& each : phase) Stream::of(group.stream).add(each);
    phase.clear();
  }
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  auto file = std::make_shared<string>();
  ncclGroupStart();
  enqueue(stream, 0, [=] { *file = comm->post("send", peer, string((const char*)input, bytes(count, type))); });
  enqueue(stream, 2, [=] { comm->wait_for(*file, false, peer); });
  return ncclGroupEnd();
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return enqueue(stream, 1, [=] { comm->take("send", peer, bytes(count, type)).copy((char*)output, string::npos); });
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, input, bytes(count, type), output, comm, stream, [=](auto all) { return reduced(all, type); });
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  auto result = [=](auto all) { return comm->rank == root ? reduced(all, type) : ""; };
  return collective(__func__, input, bytes(count, type), output, comm, stream, result);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t,
                               ncclComm_t comm, cudaStream_t stream) {
  size_t part = bytes(count, type);
  auto result = [=](auto all) { return reduced(all, type).substr(comm->rank * part, part); };
  return collective(__func__, input, part * comm->size, output, comm, stream, result);
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  const void* own = comm->rank == root ? input : output;
  return collective(__func__, own, bytes(count, type), output, comm, stream, [=](auto all) { return all[root]; });
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  size_t part = bytes(count, type);
  return collective(__func__, input, part, output, comm, stream, [=](auto all) { return joined(all, 0, part); });
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
  size_t part = bytes(count, type);
  auto result = [=](auto all) { return comm->rank == root ? joined(all, 0, part) : ""; };
  return collective(__func__, input, part, output, comm, stream, result);
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  size_t part = bytes(count, type);
  auto result = [=](auto all) { return joined(all, comm->rank * part, part); };
  return collective(__func__, input, part * comm->size, output, comm, stream, result);
}
}
