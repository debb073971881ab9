/* Plays the export's test vectors. Prints the agent's size and the time of a step, or where it
 * went wrong. It has no input files, so it runs on the robot too. */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "agent.h"

typedef struct {
    bool born, alive[COMMRL_AGENTS], action_mask[COMMRL_ACTIONS];
    float observation[COMMRL_OBSERVATION], uniform[COMMRL_DRAWS + 1], result[COMMRL_ACTIONS];
    commrl_payload inbox[COMMRL_ROUNDS + 1][COMMRL_AGENTS];
    commrl_payload outbox[COMMRL_ROUNDS + 1][COMMRL_OUTBOX];
} vector;

#include "vectors.h"

static commrl_agent agent;
static commrl_payload said[COMMRL_ROUNDS + 1][COMMRL_OUTBOX];

static void play(const vector *step) {
    if (step->born) commrl_reset(&agent);
    commrl_send(&agent, step->observation, step->alive, step->action_mask, step->uniform, said[0]);
    for (int round = 1; round < COMMRL_ROUNDS; round++)
        commrl_reply(&agent, step->inbox[round - 1], false, said[round]);
    commrl_act(&agent, step->inbox[COMMRL_ROUNDS ? COMMRL_ROUNDS - 1 : 0], false);
}

static bool near(float ours, float right) { return fabsf(ours - right) <= 1e-3f * (1 + fabsf(right)); }

static float float_at(const uint8_t *b) {
    uint32_t word = b[0] | (uint32_t)b[1] << 8 | (uint32_t)b[2] << 16 | (uint32_t)b[3] << 24;
    float value;
    memcpy(&value, &word, sizeof value);
    return value;
}

static long number_at(const uint8_t *bytes, long index) {
    long number = 0;
    for (long bit = 0, at = index * COMMRL_BITS; bit < COMMRL_BITS; bit++, at++)
        number |= (long)(bytes[at / 8] >> at % 8 & 1) << bit;
    return number;
}

static bool same(const commrl_payload *ours, const commrl_payload *right) {
    if (!ours->present || !right->present) return ours->present == right->present;
    for (long i = 0; i < COMMRL_VALUES; i++) {
        if (COMMRL_BITS == 32) {
            if (!near(float_at(ours->bytes + 4 * i), float_at(right->bytes + 4 * i))) return false;
        } else { /* rounding may tip a value to the next level */
            long gap = number_at(ours->bytes, i) - number_at(right->bytes, i);
            if (gap * gap > (COMMRL_BITS > 4 && COMMRL_VALUES > 1)) return false;
        }
    }
    return true;
}

int main(void) {
    const int steps = sizeof vectors / sizeof *vectors;
    commrl_init(&agent, VECTORS_INDEX, 0);
    for (int step = 0; step < steps; step++) {
        play(vectors + step);
        bool right = true;
        for (int round = 0; round < COMMRL_ROUNDS; round++)
            for (int to = 0; to < COMMRL_OUTBOX; to++)
                right &= same(&said[round][to], &vectors[step].outbox[round][to]);
        for (int i = 0; i < COMMRL_ACTIONS; i++)
            right &= near(agent.t.COMMRL_RESULT[i], vectors[step].result[i]);
        if (!right) {
            printf("step %d differs from the test vectors\n", step);
            return 1;
        }
    }
    long played = 0;
    clock_t began = clock();
    while (clock() - began < CLOCKS_PER_SEC / 10)
        for (int i = 0; i < 64 * steps; i++, played++) play(vectors + i % steps);
    double seconds = (double)(clock() - began) / CLOCKS_PER_SEC;
    printf("{\"agent_bytes\": %lu, \"microseconds\": %.2f}\n", (unsigned long)sizeof agent,
           1e6 * seconds / played);
    return 0;
}
