/* Sends, receives and groups. */
#include "model.h"

static int32_t word(int from, int to, int tag, size_t index) {
  return (uint32_t)index * 2654435761u + (tag << 8 | from << 4 | to);
}

struct message {
  int from, to, tag;
  size_t count;
  int32_t* words;
};

static struct message send_to(ncclComm_t comm, int from, int to, int tag, size_t count) {
  struct message message = {from, to, tag, count, malloc(count * 4 + 1)};
  for (size_t i = 0; i < count; i++) message.words[i] = word(from, to, tag, i);
  OK(ncclSend(message.words, count, ncclInt32, to, comm, NULL));
  return message;
}

static struct message receive_from(ncclComm_t comm, int from, int to, int tag, size_t count) {
  struct message message = {from, to, tag, count, calloc(count * 4 + 1, 1)};
  OK(ncclRecv(message.words, count, ncclInt32, from, comm, NULL));
  return message;
}

/* Serves both ends: a sent buffer must be unchanged. */
static void conclude_message(struct message m) {
  for (size_t i = 0; i < m.count; i++) EQUAL(m.words[i], word(m.from, m.to, m.tag, i));
  free(m.words);
}

static const size_t counts[] = {1, 0, 300001, 3, 1025, 0, 2000003, 14};

CASE(sends_and_receives_outside_a_group, .ranks = 2, .each_transport = true) {
  FOR_EACH(count, counts) {
    int from = (count - counts) % 2;
    conclude_message((rank == from ? send_to : receive_from)(comm, from, 1 - from, 0, *count));
  }
}

CASE(a_rank_sends_to_itself, .ranks = 2) {
  struct message messages[2 * COUNT_OF(counts)], *next = messages;
  OK(ncclGroupStart());
  FOR_EACH(count, counts) *next++ = receive_from(comm, rank, rank, count - counts, *count);
  FOR_EACH(count, counts) *next++ = send_to(comm, rank, rank, count - counts, *count);
  OK(ncclGroupEnd());
  FOR_EACH(message, messages) conclude_message(*message);
}

CASE(many_sends_to_one_peer_arrive_in_order, .ranks = 2, .each_transport = true) {
  /* The two sides cut the same sequence into groups differently. */
  struct message messages[300];
  int group = rank ? 7 : 100;
  OK(ncclGroupStart());
  for (int i = 0; i < (int)COUNT_OF(messages); i++) {
    messages[i] = (rank ? receive_from : send_to)(comm, 0, 1, i, i % 50 ? i % 5 : 100003);
    if (i % group == 0) OK(ncclGroupEnd()), OK(ncclGroupStart());
  }
  OK(ncclGroupEnd());
  FOR_EACH(message, messages) conclude_message(*message);
}

CASE(an_uneven_all_to_all, .ranks = 5, .each_transport = true) {
  struct message messages[2 * MAX_RANKS];
  OK(ncclGroupStart());
  for (int peer = 0; peer < ranks; peer++) {
    messages[2 * peer] = send_to(comm, rank, peer, 0, counts[(rank * 3 + peer) % COUNT_OF(counts)]);
    messages[2 * peer + 1] =
        receive_from(comm, peer, rank, 0, counts[(peer * 3 + rank) % COUNT_OF(counts)]);
  }
  OK(ncclGroupEnd());
  for (int i = 0; i < 2 * ranks; i++) conclude_message(messages[i]);
}

CASE(sends_mix_with_collectives_in_any_order, .ranks = 3, .each_transport = true) {
  struct trial* trials[COLLECTIVES];
  struct message sent, received;
  OK(ncclGroupStart());
  for (enum collective kind = 0; kind < COLLECTIVES; kind++) {
    if ((int)kind == rank * 3) sent = send_to(comm, rank, (rank + 1) % ranks, 0, 1500001);
    if ((int)kind == 8 - rank) received = receive_from(comm, (rank + 2) % ranks, rank, 0, 1500001);
    OK(issue(trials[kind] =
                 prepare(comm, CALL(kind, kind % 2 ? 5 : 100003, .root = kind % ranks))));
  }
  OK(ncclGroupEnd());
  FOR_EACH(trial, trials) conclude(*trial);
  conclude_message(sent), conclude_message(received);
}

CASE(one_group_spans_several_communicators, .ranks = 3, .each_transport = true) {
  ncclComm_t comms[] = {comm, join(NULL), join(NULL)};
  struct trial* trials[3];
  struct message messages[6];
  OK(ncclGroupStart());
  for (int i = 0; i < 3; i++) {
    /* Each rank starts with another communicator. */
    int which = (i + rank) % 3;
    OK(issue(trials[i] = prepare(comms[which], CALL(ALL_REDUCE, 200003, .salt = which))));
    messages[i] = send_to(comms[which], rank, (rank + 1) % ranks, which, 200003);
    messages[3 + i] = receive_from(comms[which], (rank + 2) % ranks, rank, which, 200003);
  }
  OK(ncclGroupEnd());
  FOR_EACH(trial, trials) conclude(*trial);
  FOR_EACH(message, messages) conclude_message(*message);
  OK(ncclCommDestroy(comms[1]));
  OK(ncclCommDestroy(comms[2]));
}

CASE(many_small_collectives_in_one_group, .ranks = 4, .each_transport = true) {
  struct trial* trials[200];
  OK(ncclGroupStart());
  for (int i = 0; i < (int)COUNT_OF(trials); i++)
    OK(issue(trials[i] =
                 prepare(comm, CALL(i % COLLECTIVES, i % 13, .root = i % ranks, .salt = i))));
  OK(ncclGroupEnd());
  FOR_EACH(trial, trials) conclude(*trial);
}

CASE(nothing_runs_before_the_outermost_group_ends, .ranks = 2) {
  int value = rank + 1, sum = 0;
  OK(ncclGroupStart());
  OK(ncclGroupStart());
  OK(ncclAllReduce(&value, &sum, 1, ncclInt32, ncclSum, comm, NULL));
  OK(ncclGroupEnd());
  barrier();
  EQUAL(sum, 0);
  OK(ncclGroupEnd());
  EQUAL(sum, 3);

  OK(ncclGroupStart());
  OK(ncclGroupEnd());
}

static float estimate(ncclComm_t comm, size_t count) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  float* data = calloc(count, sizeof *data);
  data[0] = 1;
  OK(ncclGroupStart());
  OK(ncclAllReduce(data, data, count, ncclFloat32, ncclSum, comm, NULL));
  OK(ncclGroupSimulateEnd(&info));
  CHECK(data[0] == 1);
  free(data);
  return info.estimatedTime;
}

CASE(a_simulated_group_is_estimated_and_not_run, .ranks = 2) {
  /* One rank alone simulates, so a call that ran or was counted would show. */
  if (rank == 0) {
    float small = estimate(comm, 1), large = estimate(comm, 1 << 24);
    CHECK(0 < small && small * 10 < large);
  }
  verify_member(comm, rank, ranks);
}
