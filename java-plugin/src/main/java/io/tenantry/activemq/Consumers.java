package io.tenantry.activemq;

import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.activemq.advisory.AdvisorySupport;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.MessageDispatch;

/**
 * One connection's consumers. It is its own lock, so that the client and a change of policy never
 * both remove one.
 */
final class Consumers {
  /** Those that the broker has, as it has them. */
  final Map<ConsumerId, ConsumerInfo> open = new ConcurrentHashMap<>(2);

  /**
   * Those that the client believes in and the broker no longer has, each with the denial that ended
   * it.
   */
  final Map<ConsumerId, String> ended = new ConcurrentHashMap<>(1);

  /**
   * Those that are requests to look inside the broker, each with the part of its answer that is not
   * yet sent.
   */
  final Map<ConsumerId, List<MessageDispatch>> inspections = new ConcurrentHashMap<>(1);

  /** Those that subscribed with plain names, each with the name that it gave. */
  final Map<ConsumerId, Naming.Resolved> plain = new ConcurrentHashMap<>(1);

  /**
   * Whether it is the consumer that the JMS client opens by itself to learn of temporary
   * destinations.
   */
  static boolean isImplicit(ConsumerInfo info) {
    return AdvisorySupport.TEMP_DESTINATION_COMPOSITE_ADVISORY_TOPIC.equals(info.getDestination())
        && info.getConsumerId().getSessionId() == -1
        && info.getConsumerId().getValue() == 1
        && !info.isDurable();
  }

  /** Whether the client knows a consumer that the broker does not. */
  boolean isDetached(ConsumerId id) {
    return ended.containsKey(id) || inspections.containsKey(id);
  }
}
