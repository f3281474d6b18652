package io.tenantry.activemq;

import java.util.HashMap;
import java.util.HashSet;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.MessageDispatch;

/**
 * Tells an uplink when a temporary destination is gone. The uplink asks by browsing its link name.
 * That browse brings no message, and ends with the destination.
 */
final class Watches {
  private final Guard guard;

  /** What each browser watches, by its name on this broker. */
  private final Map<ConsumerId, ActiveMQDestination> watched = new HashMap<>();

  private final Map<ActiveMQDestination, Set<ConsumerId>> browsers = new HashMap<>();

  Watches(Guard guard) {
    this.guard = guard;
  }

  void add(Client uplink, ConsumerInfo browser) {
    ActiveMQDestination linkName = browser.getDestination();
    ActiveMQDestination name =
        Objects.requireNonNullElse(guard.linkNames.homeOf(uplink, linkName), linkName);
    uplink.consumers.ended.put(browser.getConsumerId(), "this browse brings no messages");
    synchronized (this) {
      watched.put(browser.getConsumerId(), name);
      browsers.computeIfAbsent(name, unused -> new HashSet<>()).add(browser.getConsumerId());
    }
    if (!guard.standIns.exists(name)) {
      removed(name);
    }
  }

  synchronized void forget(ConsumerId browser) {
    ActiveMQDestination name = watched.remove(browser);
    if (name != null) {
      browsers.computeIfPresent(
          name, (it, all) -> all.remove(browser) && all.isEmpty() ? null : all);
    }
  }

  void removed(ActiveMQDestination temporary) {
    Set<ConsumerId> toTell;
    synchronized (this) {
      toTell = Objects.requireNonNullElse(browsers.remove(temporary), Set.of());
      toTell.forEach(watched::remove);
    }
    for (ConsumerId browser : toTell) {
      Client uplink = guard.client(browser.getConnectionId());
      if (uplink != null) {
        MessageDispatch end = new MessageDispatch();
        end.setConsumerId(browser);
        end.setDestination(temporary);
        uplink.connection.dispatchAsync(end);
      }
    }
  }
}
