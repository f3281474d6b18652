package io.tenantry.activemq;

import java.io.IOException;
import java.util.Objects;
import org.apache.activemq.ScheduledMessage;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.command.Message;
import org.apache.activemq.util.TypeConversionSupport;

/** Reads the properties with which a message asks ActiveMQ's scheduler for a later delivery. */
final class Schedule {
  private final boolean enabled;

  Schedule(BrokerService service) {
    enabled = service.isSchedulerSupport();
  }

  boolean repeats(Message message) throws IOException {
    return enabled
        && (message.getProperty(ScheduledMessage.AMQ_SCHEDULED_CRON) != null
            || !"0"
                .equals(
                    Objects.toString(
                        message.getProperty(ScheduledMessage.AMQ_SCHEDULED_REPEAT), "0")));
  }

  /** How long the scheduler will hold a message. With no delay it waits for one period. */
  long delayMillis(Message message) throws IOException {
    if (!enabled || message.getProperty(ScheduledMessage.AMQ_SCHEDULED_ID) != null) {
      return 0;
    }
    long delay = millis(message, ScheduledMessage.AMQ_SCHEDULED_DELAY);
    return delay > 0 ? delay : millis(message, ScheduledMessage.AMQ_SCHEDULED_PERIOD);
  }

  private static long millis(Message message, String property) throws IOException {
    Object value = message.getProperty(property);
    try {
      Object number = value == null ? null : TypeConversionSupport.convert(value, Long.class);
      return number == null ? 0 : Math.max(0, (Long) number);
    } catch (NumberFormatException unreadable) {
      // The scheduler refuses this message, so it holds nothing.
      return 0;
    }
  }

  static void cancel(Message message) throws IOException {
    message.removeProperty(ScheduledMessage.AMQ_SCHEDULED_CRON);
    message.removeProperty(ScheduledMessage.AMQ_SCHEDULED_PERIOD);
    message.removeProperty(ScheduledMessage.AMQ_SCHEDULED_DELAY);
  }
}
