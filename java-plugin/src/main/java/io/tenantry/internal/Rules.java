package io.tenantry.internal;

import io.tenantry.Action;
import java.security.cert.X509Certificate;
import java.util.concurrent.atomic.LongAdder;

/**
 * The core's tenant policy, under the node's current bundle. A destination is {@code queue://x} or
 * the like.
 */
public final class Rules implements AutoCloseable {
  /** What a client may want from a broker, apart from a destination. */
  public enum Operation {
    ACT_AS_BROKER,
    USE_FOREIGN_ID,
    XA,
    SCHEDULE_REPEATS
  }

  private interface Question<T> {
    T ask(long policy, long who);
  }

  private final Handle policy;
  private final LongAdder questions = new LongAdder();

  /** The node is null for a broker that keeps an existing PKI. */
  public Rules(Settings settings, Handle node) {
    policy =
        new Handle(
            settings.handle.call(
                read ->
                    node == null
                        ? Native.policyNew(read, 0)
                        : node.call(own -> Native.policyNew(read, own))));
  }

  public Principal admit(X509Certificate[] chain) {
    return policy.call(rules -> new Principal(Native.admit(rules, Tls.encode(chain))));
  }

  public Principal admitAsserted(String user, String password) {
    return policy.call(rules -> new Principal(Native.admitAsserted(rules, user, password)));
  }

  /** Throws if the connection must be closed. */
  public void recheck(Principal who) {
    policy.run(rules -> who.handle.run(me -> Native.recheck(rules, me)));
  }

  public Verdict decide(Principal who, Action action, String destination) {
    return new Verdict(
        ask(who, (rules, me) -> Native.decide(rules, me, action.ordinal(), destination)));
  }

  /** The creator is null if it is unknown. */
  public Verdict decideTemporary(
      Principal who, Action action, String name, boolean own, Principal creator) {
    int wanted = action.ordinal();
    return new Verdict(
        ask(
            who,
            (rules, me) ->
                creator == null
                    ? Native.decideTemporary(rules, me, wanted, name, own, 0)
                    : creator.handle.call(
                        other -> Native.decideTemporary(rules, me, wanted, name, own, other))));
  }

  public Verdict decide(Principal who, Operation operation, String what) {
    return new Verdict(
        ask(who, (rules, me) -> Native.decideOperation(rules, me, operation.ordinal(), what)));
  }

  public Verdict decideImport(Principal bridge, String destination, String stamp) {
    return new Verdict(
        ask(bridge, (rules, me) -> Native.decideImport(rules, me, destination, stamp)));
  }

  public String[] narrowDemand(Principal bridge, String destination) {
    return ask(bridge, (rules, me) -> Native.narrowDemand(rules, me, destination));
  }

  public boolean maySee(Principal who, Principal client) {
    return ask(
        who, (rules, me) -> client.handle.call(other -> Native.maySeeClient(rules, me, other)));
  }

  /** Whether {@code who} may hear of a destination, or of a message on it. */
  public boolean maySee(Principal who, boolean topic, String name, boolean message) {
    return ask(who, (rules, me) -> Native.maySeeDestination(rules, me, topic, name, message));
  }

  public String stamp(Principal sender, String name) {
    return ask(sender, (rules, me) -> Native.stamp(rules, me, name));
  }

  /** The tenant that owns a name, or null. */
  public String owner(String name) {
    questions.increment();
    return policy.call(rules -> Native.owner(rules, name));
  }

  /** Whether a subscription leaves out a queue that it matches. Both are bare names. */
  public boolean skipsQueue(Principal who, String pattern, String queue) {
    return ask(who, (rules, me) -> Native.skipsQueue(me, pattern, queue));
  }

  /** The queue for a name's dead letters, or null if no tenant owns it. */
  public String deadLetterQueue(String name) {
    questions.increment();
    return policy.call(rules -> Native.deadLetterQueue(rules, name));
  }

  /** How many questions about operations and messages have crossed JNI. */
  public long questions() {
    return questions.sum();
  }

  private <T> T ask(Principal who, Question<T> question) {
    questions.increment();
    return policy.call(rules -> who.handle.call(me -> question.ask(rules, me)));
  }

  @Override
  public void close() {
    policy.close();
  }
}
