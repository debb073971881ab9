/* What agent.py does around the stages: packets, memory and the choice of an action. */
#include "agent.h"

#include <math.h>
#include <string.h>

static float draw(commrl_agent *agent) { /* xorshift, in [0, 1) */
    uint32_t x = agent->random;
    x ^= x << 13;
    x ^= x >> 17;
    x ^= x << 5;
    agent->random = x;
    return (float)(x >> 8) / 16777216.0f;
}

void commrl_init(commrl_agent *agent, int index, uint32_t seed) {
    memset(agent, 0, sizeof *agent);
    agent->index = index;
    agent->stage = -1;
    agent->random = (seed * 2654435761u + (uint32_t)index * 2246822519u) | 1;
    agent->t.index[0] = index;
}

void commrl_reset(commrl_agent *agent) {
    memset(agent->t.memory, 0, COMMRL_CLEARED * sizeof(float));
}

static int other(const commrl_agent *agent, int place) { return place + (place >= agent->index); }

/* Each number's bits go from the lowest. A float32 is a number of 32 bits. */
static void pack(const commrl_number *numbers, uint8_t *bytes) {
    memset(bytes, 0, COMMRL_BYTES);
    for (long i = 0; i < COMMRL_VALUES; i++) {
        uint32_t word;
        memcpy(&word, numbers + i, sizeof word);
        long at = i * COMMRL_BITS;
        for (uint64_t bits = (uint64_t)word << at % 8, byte = at / 8; bits; bits >>= 8)
            bytes[byte++] |= (uint8_t)bits;
    }
}

/* False if a value is not finite. */
static bool unpack(const uint8_t *bytes, commrl_number *numbers) {
    bool finite = true;
    for (long i = 0; i < COMMRL_VALUES; i++) {
        long at = i * COMMRL_BITS;
        uint64_t bits = 0;
        for (long byte = (at + COMMRL_BITS - 1) / 8; byte >= at / 8; byte--)
            bits = bits << 8 | bytes[byte];
        uint32_t word = (uint32_t)(bits >> at % 8 & ((1ull << COMMRL_BITS) - 1));
        finite &= (word & 0x7f800000u) != 0x7f800000u;
        memcpy(numbers + i, &word, sizeof word);
    }
    return finite;
}

static void speak(commrl_agent *agent, commrl_payload *outbox) {
    commrl_run(&agent->t, agent->stage++);
    for (int to = 0; to < COMMRL_OUTBOX; to++) {
        bool wanted = !COMMRL_ADDRESSED ||
                      (to != agent->index && agent->t.alive[to - (to > agent->index)]);
        if ((outbox[to].present = wanted && agent->t.sent[to]))
            pack(agent->t.packet + to * COMMRL_VALUES, outbox[to].bytes);
    }
}

static void hear(commrl_agent *agent, const commrl_payload *inbox, bool denied) {
    for (int place = 0; place < COMMRL_AGENTS - 1; place++) {
        const commrl_payload *payload = inbox + other(agent, place);
        commrl_number *numbers = agent->t.packets + place * COMMRL_VALUES;
        agent->t.delivered[place] = payload->present && unpack(payload->bytes, numbers);
        if (!agent->t.delivered[place]) memset(numbers, 0, COMMRL_VALUES * sizeof *numbers);
    }
    agent->t.denied[0] = denied;
}

bool commrl_send(commrl_agent *agent, const float *observation, const bool *alive,
                 const bool *action_mask, const float *uniform, commrl_payload *outbox) {
    commrl_tensors *t = &agent->t;
    for (long i = 0; i < COMMRL_OBSERVATION; i++)
        if (!isfinite(observation[i])) return false;
    memcpy(t->observation, observation, sizeof t->observation);
    memcpy(t->action_mask, action_mask ? action_mask : commrl_offered[agent->index],
           sizeof t->action_mask);
    for (long i = 0; i < COMMRL_DRAWS; i++) t->uniform[i] = uniform ? uniform[i] : draw(agent);
    for (int place = 0; place < COMMRL_AGENTS - 1; place++) {
        int slot = other(agent, place);
        bool audible = commrl_channels[slot] == commrl_channels[agent->index];
        t->alive[place] = audible && (!alive || alive[slot]);
    }
    agent->stage = 0;
    if (COMMRL_ROUNDS)
        speak(agent, outbox);
    else if (outbox)
        outbox[0].present = false;
    return true;
}

bool commrl_reply(commrl_agent *agent, const commrl_payload *inbox, bool denied,
                  commrl_payload *outbox) {
    if (agent->stage < 1 || agent->stage >= COMMRL_ROUNDS) return false;
    hear(agent, inbox, denied);
    speak(agent, outbox);
    return true;
}

static float choose(commrl_agent *agent, int part) {
    commrl_tensors *t = &agent->t;
#if COMMRL_CONTINUOUS
    float value = t->action[part], most = commrl_largest[agent->index][part];
    if (!COMMRL_GREEDY) /* Box and Muller's transform */
        value += t->scale[part] * sqrtf(-2 * logf(1 - draw(agent))) * cosf(6.2831853f * draw(agent));
    return fminf(fmaxf(value, -most), most);
#else
    const int options = COMMRL_ACTIONS / COMMRL_CHOICES;
    float left = COMMRL_GREEDY ? INFINITY : draw(agent);
    for (int option = 0; option < options; option++)
        if ((left -= t->probabilities[part * options + option]) < 0) return (float)option;
    return (float)t->action[part];
#endif
}

bool commrl_act(commrl_agent *agent, const commrl_payload *inbox, bool denied) {
    if (agent->stage != COMMRL_ROUNDS) return false;
    if (COMMRL_ROUNDS) hear(agent, inbox, denied);
    commrl_run(&agent->t, agent->stage++);
    memcpy(agent->t.memory, agent->t.next_memory, sizeof agent->t.memory);
    for (int part = 0; part < COMMRL_CHOICES; part++) agent->choice[part] = choose(agent, part);
    return true;
}
