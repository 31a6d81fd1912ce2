#include "worker.h"

#include "build.h"

#include <cerrno>
#include <cstring>
#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

extern char **environ;

namespace hvdtrain {

namespace {
constexpr int WORKERS_SOCKET = 3;
std::vector<std::unique_ptr<Worker>> idle_workers;
}    // namespace

std::unique_ptr<Worker> Worker::hire()
{
  if (idle_workers.empty()) return std::make_unique<Worker>();
  auto worker = std::move(idle_workers.back());
  idle_workers.pop_back();
  return worker;
}

void Worker::release(std::unique_ptr<Worker> worker)
{
  idle_workers.push_back(std::move(worker));
}

Worker::Worker()
{
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
    throw WorkerLost(std::string("There is no socket for the model's process: ") + strerror(errno));
  socket = ends[0];

  // A fork would be unsafe beside MPI's pinned memory.
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], WORKERS_SOCKET);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  // -P keeps Python from importing a file of the working directory in place of a package.
  const char *words[] = {PYTHON, "-P", "-m", "hvdtrain.deploy.lammps.worker", SOURCE_DIGEST, nullptr};
  const int problem = posix_spawn(&process, PYTHON, &actions, nullptr, const_cast<char **>(words), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (problem) {
    close(socket);
    throw WorkerLost(std::string("Cannot start ") + PYTHON + ": " + strerror(problem) +
                     ". Run `hvdtrain lammps --plugin` again, with a Python that every node can see.");
  }
  answers = fdopen(socket, "r");
}

Worker::~Worker()
{
  fclose(answers);    // the worker ends as soon as it notices
  if (process) waitpid(process, nullptr, 0);
}

void Worker::send_bytes(const void *data, int64_t bytes)
{
  const char *size = reinterpret_cast<const char *>(&bytes), *content = static_cast<const char *>(data);
  unsent.insert(unsent.end(), size, size + sizeof bytes);
  unsent.insert(unsent.end(), content, content + bytes);
}

std::string Worker::receive_text()
{
  std::string text;
  receive(text);
  return text;
}

int64_t Worker::receive_size()
{
  int64_t bytes;
  read_all(&bytes, sizeof bytes);
  return bytes;
}

void Worker::flush()
{
  for (size_t done = 0; done < unsent.size();) {
    const ssize_t count = ::send(socket, unsent.data() + done, unsent.size() - done, MSG_NOSIGNAL);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) report_loss();
    done += count;
  }
  unsent.clear();
}

void Worker::read_all(void *data, size_t bytes)
{
  flush();
  for (size_t done = 0; done < bytes;) {
    clearerr(answers);
    done += fread(static_cast<char *>(data) + done, 1, bytes - done, answers);
    if (feof(answers) || (ferror(answers) && errno != EINTR)) report_loss();
  }
}

void Worker::report_loss()
{
  int status = 0;
  waitpid(process, &status, 0);
  process = 0;
  if (WIFSIGNALED(status))
    throw WorkerLost("The model's process was ended by signal " + std::to_string(WTERMSIG(status)) +
                     ". If memory ran out, use more nodes or fewer atoms.");
  throw WorkerLost("The model's process ended with status " + std::to_string(WEXITSTATUS(status)) +
                   ". Its last words are on standard error.");
}

}    // namespace hvdtrain
