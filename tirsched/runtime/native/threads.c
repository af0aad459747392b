// The thread pool of an exported CPU kernel, which runs without TVM's.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

// What TVM's code for a parallel loop expects.
typedef struct {
  void *barrier;
  int32_t tasks;
} Group;
typedef int (*Task)(int task, Group *group, void *closure);

enum { MOST_THREADS = 1024, YIELDS_BEFORE_SLEEP = 2000 };

static struct Pool {
  pthread_mutex_t in_use;  // held by the caller whose loop the workers are running
  pthread_mutex_t lock;
  pthread_cond_t wake;
  int threads;  // the caller included; 0 until the workers start
  Task task;
  void *closure;
  atomic_uint round;
  atomic_int unfinished;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static int wanted_threads(void) {
  const char *names[] = {"TIRSCHED_NUM_THREADS", "TVM_NUM_THREADS", "OMP_NUM_THREADS"};
  long count = 0;
  for (int i = 0; i < 3 && count < 1; i++)
    if (getenv(names[i])) count = strtol(getenv(names[i]), NULL, 10);
  cpu_set_t allowed;
  if (count < 1 && !sched_getaffinity(0, sizeof allowed, &allowed)) count = CPU_COUNT(&allowed);
  if (count < 1) count = sysconf(_SC_NPROCESSORS_ONLN);
  return count < MOST_THREADS ? (int)count : MOST_THREADS;
}

static void *work(void *position) {
  for (unsigned done = 0;; done++) {
    // Parallel loops often come in quick succession, and waking a thread is slow.
    for (int i = 0; i < YIELDS_BEFORE_SLEEP && pool.round == done; i++) sched_yield();
    if (pool.round == done) {
      pthread_mutex_lock(&pool.lock);
      while (pool.round == done) pthread_cond_wait(&pool.wake, &pool.lock);
      pthread_mutex_unlock(&pool.lock);
    }
    Group group = {NULL, pool.threads};
    pool.task((int)(intptr_t)position, &group, pool.closure);
    pool.unfinished--;
  }
  return NULL;
}

// A forked child has none of its parent's workers.
static void forget_workers(void) {
  pool = (struct Pool){PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER,
                       PTHREAD_COND_INITIALIZER};
}

__attribute__((constructor)) static void watch_for_forks(void) {
  pthread_atfork(NULL, NULL, forget_workers);
}

static void start_workers(void) {
  int wanted = wanted_threads();
  pthread_t thread;
  pool.threads = 1;
  while (pool.threads < wanted &&
         !pthread_create(&thread, NULL, work, (void *)(intptr_t)pool.threads)) {
    pthread_detach(thread);
    pool.threads++;
  }
}

// Our tasks report failure through their closure, and always return 0.
static int launch(Task task, void *closure, int requested) {
  (void)requested;
  if (pthread_mutex_trylock(&pool.in_use)) {
    Group alone = {NULL, 1};
    return task(0, &alone, closure);
  }
  if (!pool.threads) start_workers();
  pool.task = task;
  pool.closure = closure;
  pool.unfinished = pool.threads - 1;
  pthread_mutex_lock(&pool.lock);
  pool.round++;
  pthread_cond_broadcast(&pool.wake);
  pthread_mutex_unlock(&pool.lock);

  Group group = {NULL, pool.threads};
  task(0, &group, closure);
  while (pool.unfinished) sched_yield();
  pthread_mutex_unlock(&pool.in_use);
  return 0;
}

// The generated code calls through this pointer. Hidden, so that no loader replaces it.
__attribute__((visibility("hidden"))) int (*__TVMBackendParallelLaunch)(Task, void *, int) = launch;
