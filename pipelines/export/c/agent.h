/* One exported agent in C99. It allocates nothing, and needs only the C library's maths.
 *
 *   commrl_init(&agent, index, seed);
 *   commrl_reset(&agent);                                   as each life begins
 *   commrl_send(&agent, observation, alive, mask, NULL, outbox);
 *   commrl_reply(&agent, inbox, denied, outbox);            COMMRL_ROUNDS - 1 times
 *   commrl_act(&agent, inbox, denied);                      then read agent.choice
 */
#ifndef COMMRL_AGENT_H
#define COMMRL_AGENT_H

#include "model.h"

typedef struct {
    bool present;
    uint8_t bytes[COMMRL_BYTES];
} commrl_payload;

typedef struct {
    commrl_tensors t;             /* as the manifest names them; t.bid and t.trust among them */
    float choice[COMMRL_CHOICES]; /* the action: each choice's index, or its continuous values */
    int index, stage;
    uint32_t random;
} commrl_agent;

void commrl_init(commrl_agent *agent, int index, uint32_t seed);
void commrl_reset(commrl_agent *agent);

/* `alive` covers the whole team. With NULL, all live, all that this agent has is legal, and it
 * draws its own `uniform` numbers. An outbox has COMMRL_OUTBOX payloads: one or, if messages are
 * addressed, one for each agent.
 * False, with nothing changed, if the observation is not finite. */
bool commrl_send(commrl_agent *agent, const float *observation, const bool *alive,
                 const bool *action_mask, const float *uniform,
                 commrl_payload *outbox);

/* An inbox has a place for each sender. False, with nothing changed, if called out of turn. */
bool commrl_reply(commrl_agent *agent, const commrl_payload *inbox, bool denied,
                  commrl_payload *outbox);
bool commrl_act(commrl_agent *agent, const commrl_payload *inbox, bool denied);

#endif
